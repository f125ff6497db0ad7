import pytest

from overlaptrace.model.settings import Rule
from overlaptrace.tables.rows.classifier import classify_names
from overlaptrace.tables.rows.kernel_names import short_name

UB = "userbuffers_fp16_sum_inplace_gpu_"
COMMUNICATION = {
    ("all_reduce", "transfer"): f"""
        ncclKernel_AllReduce_RING_LL_Sum_float ncclSymkDevKernel_AllReduce_AGxLL_R_sum_bf16 {UB}rr
        {UB}rw {UB}mc {UB}rr_blocked {UB}rr_blocked2 fbgemm_gpu::one_shot_all_reduce<8,false>
        fbgemm_gpu::two_shot_all_reduce_pipelined<8,true>
        fbgemm_gpu::two_shot_all_reduce<8,true,false> vllm::cross_device_reduce_2stage<half,4>
        sglang::allreduce_LL_2node all_reduce_one_shot_push_kernel oneShotAllReduceKernel
        tensorrt_llm::kernels::twoshotAllreduceKernel mixed_comm::allreduce_kernel
        pcie_ipc::ipc_ring_kernel pcie_ipc::push_oneshot_param_kernel aiter::allReduceQuantFp8
        quickreduce::allreduce_prototype_twoshot aiter::ar_ll_gfx1250 ar_gfx1250_two
        two_shot_all_reduce_kernel_inplace<float,16,8> two_shot_all_reduce_kernel<float,16,8,false>
        multimem_all_reduce_kernel multimem_one_shot_all_reduce_kernel rdxn_on_stream_kernel
        mscclpp::collective::allreducePacket _ZN4vllm26cross_device_reduce_1stageI6__halfLi2EEEvPi
        """,
    ("all_gather", "transfer"): f"""
        NCCLKernel_AllGather_RING {UB}rr_ag {UB}rw_ag {UB}mc_ag {UB}rr_blocked2_ag ag_nvl_kernel
        mixed_comm::allgather_kernel aiter::allgather_lastdim ag_gfx1250_x
        multimem_all_gather_kernel _multimem_all_gather_3_kernel fcollect_on_stream_kernel
        mscclpp::collective::allgatherFullmesh2
        """,
    ("reduce_scatter", "transfer"): f"""
        ncclDevKernel_ReduceScatter_Sum_bf16_RING_LL {UB}rr_rs {UB}mc_rs_oop {UB}rr_rs_oop_fp8
        {UB}rr_rs_oop_stride_multiatomic {UB}rr_blocked2_rs fbgemm_gpu::reduce_scatter<8,false>
        fbgemm_gpu::two_shot_all_reduce<8,false,true>
        two_shot_all_reduce_kernel<float,16,8,true,false> mixed_comm::reducescatter_kernel
        mixed_comm::fused_reducescatter_allreduce_kernel aiter::reduce_scatter_split_lastdim
        rs_gfx1250_x reduce_scatter_cross_device_store _multimem_reduce_scatter_v_kernel
        reducescatter_on_stream_kernel
        """,
    ("all_to_all", "transfer"): """
        kuserbuffers_alltoall moeAllToAllKernel moeA2ADispatchKernel moeA2ACombineKernel
        ulysses_a2a_kernel deep_ep::intranode::dispatch deep_ep::legacy::internode_ll::combine
        dpsk::ep::internode::combine deep_ep::elastic::hybrid_dispatch_impl
        hybrid_ep::combine_kernel allToAllV allToAllV_2d alltoall_on_stream_kernel
        """,
    ("send_recv", "transfer"): """
        ncclDevKernel_SendRecv kuserbuffers_pushsendrecv_multiatomic kuserbuffers_pullsendrecv
        deep_ep::elastic::pp_send_impl deep_ep::elastic::engram_fetch_impl
        nvshmemi_proxy_rma_entrypoint
        """,
    ("broadcast", "transfer"): "ncclDevKernel_Broadcast_RING_LL broadcast_on_stream_kernel",
    (None, "transfer"): """
        ncclDevKernel_Generic_4 rccl_main_kernel mscclKernel_Sum_half_LL_false
        mscclpp::executionKernel
        """,
    ("all_reduce", "fused"): """
        allreduce_fusion_kernel_oneshot_lamport oneshotAllreduceFusionKernel rmsNormLamport
        lamport_style_one_shot_all_reduce_norm_kernel
        moefinalize_allreduce_fusion_kernel_oneshot_lamport aiter::allreduce_fusion_kernel_1stage
        allreduce_rmsnorm_prototype_twoshot allreduce_mhc_post_large_m_kernel
        """,
    ("reduce_scatter", "fused"): "_multimem_reduce_scatter_residual_add_kernel",
}
WAITS = """
    kuserbuffers_pushsend kuserbuffers_pushrecv kuserbuffers_pullrecv kuserbuffers_pullsend
    kuserbuffers_inc kuserbuffers_dummy kuserbuffers_proxysend wait_until_on_stream_and_reset
    dpsk::ep::internode::notify_dispatch deep_ep::intranode::cached_notify_combine
    deep_ep::intranode::barrier deep_ep::internode_ll::clean_low_latency_buffer
    deep_ep::elastic::engram_fetch_wait_impl hybrid_ep::rdma_sync_kernel exchangeSplitAndOffset_2d
    c10d::symmetric_memory::put_signal_kernel barrier_on_stream_kernel_threadgroup
    nvshmemi_signal_wait_until_on_stream_kernel nvshmemi_signal_op_kernel
    nvshmemi_proxy_quiet_entrypoint
    """
LOCAL = """
    at::native::reduce_kernel<512,1> cublasLt::splitKreduce_kernel cub::DeviceReduceKernel
    reduce_segments reduce_dbias_kernel cuda::reduce_fused_impl reduce_bf16_cuda oneRankReduce
    at::native::_scatter_gather_elementwise_kernel vectorized_gather_kernel sbtopk::gatherTopK
    scatter_reduce_kernel dpsk::ep::cuda::get_dispatch_layout moe_permute_kernel dispatch combine
    deep_ep::elastic::dispatch_copy_epilogue_impl deep_ep::internode_ll::clean_mask_buffer
    hybrid_ep::scan hybrid_ep::unpermute_kernel FlashAttentionForwardCombine
    flash_fwd_splitkv_combine_kernel cutlass::Kernel<cutlass::gemm::collective::CollectiveMma>
    cutlass::device_kernel<PersistentAsyncInputScheduler> dpsk::grouped_gemm::fp8_gemm
    fbgemm_gpu::permute_2D_lengths_kernel aiter::add_rmsnorm vllm::rms_norm_kernel
    CatArrayBatchedCopy multi_tensor_apply_kernel triton_poi_fused_all_reduce_3
    triton_red_fused_all_reduce_native_layer_norm_1 moeA2APrepareDispatchKernel
    computeSendRecvIndicesKernel inplaceSendRecvRankCumSumKernel lamport_initialize_kernel
    aiter::local_device_load_rmsnorm_naive producer_kernel my_kernel<ncclComm>
    at::native::cross_kernel flashinfer::trtllm_allreduce::reduce_fusion::rms_norm_kernel<half>
    """


def classify(name, rules=()):
    """As a profiler prints it, with a parameter type that must not count."""
    printed = name if name.startswith("_Z") else f"void {name}(ncclDevComm*, int)"
    return classify_names([printed], rules)[0]


@pytest.mark.parametrize(("collective", "role"), COMMUNICATION)
def test_communication(collective, role):
    names = COMMUNICATION[collective, role].split()
    assert {name: classify(name) for name in names} == dict.fromkeys(
        names, ("comm", collective, role)
    )


def test_waits():
    assert [name for name in WAITS.split() if classify(name).role != "wait"] == []


def test_look_alikes_are_compute():
    assert [name for name in LOCAL.split() if classify(name).kind != "compute"] == []


def test_set_up_kernels_neither_communicate_nor_hide_anything():
    assert classify("nvshmemi_team_creation_kernel").kind == "copy"


def test_an_anonymous_namespace_is_not_the_parameter_list():
    assert classify("(anonymous namespace)::one_shot_all_reduce_kernel<float, 16>").kind == "comm"


def test_generic_names_count_only_beside_userbuffers():
    assert classify_names(["producer_kernel(void*)", f"{UB}rr_rs(int)"])[0].role == "wait"


def test_a_users_rules_come_first():
    rules = [Rule(pattern="acme::push<2", collective="send"), Rule(pattern="nccl", kind="compute")]
    assert classify("acme::push<2>", rules) == ("comm", "send", "transfer")
    assert classify("acme::push<3>", rules).kind == "compute"
    assert classify("ncclDevKernel_Generic", rules).kind == "compute"


def test_a_return_type_is_not_the_name():
    name = "std::enable_if<!(false), void>::type internal::gemvx::kernel<int, 6>(Params<float>)"
    assert short_name(name) == "gemvx::kernel"
