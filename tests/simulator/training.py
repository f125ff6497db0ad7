"""What the jobs share: a transformer's operators, and the loop around a training step."""

from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from random import Random
from statistics import fmean

from tests.simulator.stalls import Staller, Stalls

MB = 1 << 20
_GEMM = (
    "sm90_xmma_gemm_bf16bf16_bf16f32_f32_{}_n_tilesize128x128x64_warpgroupsize1x1x1"
    "_execute_segment_k_off_kernel__5x_cublas"
)
_ELEMENTWISE = (
    "void at::native::vectorized_elementwise_kernel<4, at::native::{0}, std::array<char*, 2ul> >"
    "(int, at::native::{0}, std::array<char*, 2ul>)"
)
_NATIVE = "void at::native::(anonymous namespace)::"
_FLASH = (
    "void pytorch_flash::{}<Flash_kernel_traits<128, 128, 64, 4, cutlass::bfloat16_t> >(Params)"
)
GEMM = _GEMM.format("tn")
ADD = _ELEMENTWISE.format("CUDAFunctor_add<c10::BFloat16>")
MUL = _ELEMENTWISE.format("AUnaryFunctor<c10::BFloat16, MulFunctor<float> >")
REDUCE = "void at::native::reduce_kernel<512, 1, at::native::ReduceOp<float> >(ReduceOp<float>)"
_LOSS = f"{_NATIVE}cunn_SoftMaxForward<8, c10::BFloat16, float, float>(float*, c10::BFloat16*, int)"
_TOP_K = "void at::native::mbtopk::gatherTopK<float, unsigned int, 2>(TensorInfo<float>)"
_ADAM = f"{_NATIVE}multi_tensor_apply_kernel<FusedOptimizerTensorListMetadata<4>, FusedAdamMathFunctor<float, 4> >(int)"  # noqa: E501


@dataclass(frozen=True)
class Operator:
    name: str
    kernel: str
    us: float
    node: str
    """Its node in the autograd graph."""
    backward: tuple[tuple[str, str, float], ...]
    """The operator, kernel and time of each launch of that node."""
    weights: float = 0.0
    """Its share of a layer's parameters."""


def _linear(us, weights):
    backward = tuple(("aten::mm", _GEMM.format(layout), us) for layout in ("nn", "nt"))
    return Operator("aten::linear", GEMM, us, "MmBackward0", backward, weights)


NORM = Operator(
    "aten::layer_norm",
    f"{_NATIVE}vectorized_layer_norm_kernel<c10::BFloat16, float>(int, float, c10::BFloat16*)",
    40,
    "NativeLayerNormBackward0",
    (
        (
            "aten::native_layer_norm_backward",
            f"{_NATIVE}layer_norm_grad_input_kernel<float>(int)",
            70,
        ),
    ),
)
ATTENTION = Operator(
    "aten::scaled_dot_product_attention",
    _FLASH.format("flash_fwd_kernel"),
    250,
    "ScaledDotProductFlashAttentionBackward0",
    (
        (
            "aten::_scaled_dot_product_flash_attention_backward",
            _FLASH.format("flash_bwd_dq_dk_dv_loop_seqk_parallel_kernel"),
            600,
        ),
    ),
)
_GELU = Operator(
    "aten::gelu",
    _ELEMENTWISE.format("GeluCUDAKernelImpl"),
    50,
    "GeluBackward0",
    (("aten::gelu_backward", _ELEMENTWISE.format("GeluBackwardCUDAKernelImpl"), 70),),
)
# A layer takes 1.68 ms forward and 3.33 ms backward.
BLOCKS = {
    "attention": (NORM, _linear(300, 3 / 12), ATTENTION, _linear(120, 1 / 12)),
    "mlp": (NORM, _linear(420, 4 / 12), _GELU, _linear(420, 4 / 12)),
}


@dataclass(frozen=True, kw_only=True)
class Job(Stalls):
    layers: int = 6
    steps: int = 4
    warmup_steps: int = 1
    """They run before the profiler starts."""
    layer_mb: float = 48.0
    """The size of a layer's parameters, and of its gradients."""
    compute_scale: float = 1.0
    """Multiplies the work of a layer's kernels. Below about 0.1 the host limits the step."""
    uneven_work: dict[int, float] = field(default_factory=dict)
    """For a data-parallel replica, the factor by which its kernels and their grids are larger."""
    reshuffle_work: bool = False
    """Deals those factors out anew in each step, as a sampler does with long sequences."""
    long_sequence: float = 1.0
    """The factor by which attention takes longer on one replica, the next one in each step. Packed
    sequences have as many tokens everywhere, so no other kernel differs, and no grid."""
    slow_loader: dict[int, float] = field(default_factory=dict)
    """For a rank, the milliseconds that its data loader takes on top of the usual 0.2."""
    sync_after_layer: int | None = None
    """Calls `.item()` after this layer's forward pass, in a range named `log_activations`."""
    log_ms: float = 0.0
    """Host work after that call. The GPU idles through it, since its queue is empty."""
    sync_removed: bool = False
    """Keeps that range, its kernel and its host work, but does not wait for the value."""
    sync_each_step: bool = True
    """Reads the loss at the end of a step. Without that, the host runs steps ahead."""
    statistics: str | None = None
    """After each block's forward pass, sums something in a range named `statistics`. The replicas
    all-reduce it at once ("blocking"), by the step's end ("deferred") or not at all ("local")."""
    statistics_mb: float = 1 / 256
    metrics_ms: float = 0.0
    """Kernels that nothing needs, in a range named `metrics`."""
    metrics_late: bool = False
    """Runs them once the last gradients are on their way, and so beside that collective."""
    mark_steps: bool = True
    labels: bool = False
    """Adds a user's ranges: `forward`, `backward`, and in the first `attention` and `mlp`."""

    @property
    def replica_size(self):
        """How many neighbouring ranks hold one copy of the model."""
        return 1

    def work_factors(self, step):
        """For each replica, how much larger than usual its work is in that step."""
        factors = [self.uneven_work.get(own, 1) for own in range(self.ranks // self.replica_size)]
        if self.reshuffle_work:
            Random(f"{self.seed} work {step}").shuffle(factors)
        return factors

    def balanced(self):
        """The same job with the same total of work, shared evenly."""
        scale = self.compute_scale * fmean(self.work_factors(0))
        even = replace(self, compute_scale=scale, uneven_work={}, reshuffle_work=False)
        if self.long_sequence == 1:
            return even
        attention = 1 + (self.long_sequence - 1) * self.replica_size / self.ranks
        return replace(even, long_sequence=1, kernel_time=self.kernel_time | {"flash": attention})

    def program(self, host):
        step = self.prepare(host)
        for number in range(self.warmup_steps + self.steps):
            if number == self.warmup_steps:
                host.start_profiler()
            with host.step(f"ProfilerStep#{number}" if self.mark_steps else None):
                step()
            host.work(20)
        host.synchronize()

    def prepare(self, host):
        """Sets a rank up, and returns the function that runs one step on it."""
        raise NotImplementedError


def launch(host, op, kernel, us, grid=1024):
    """One eager operator: Python, dispatch and a launch."""
    host.work(8)
    with host.op(op):
        host.work(7)
        host.launch(kernel, us, grid)
        host.work(2)


def item(host, wait=True):
    with host.op("aten::item"), host.op("aten::_local_scalar_dense"):
        host.work(5)
        host.copy("DtoH", 4)
        if wait:
            host.synchronize_stream()
        host.work(2)


@contextmanager
def autograd_node(host, name):
    host.work(3)
    with host.op(f"autograd::engine::evaluate_function: {name}"):
        host.work(2)
        yield
        host.work(2)


class Model:
    """One rank's layers. The hooks are where a framework communicates."""

    def __init__(self, job, host, replicas=None, scale=1.0):
        """`replicas` is the data-parallel process group, if there is one."""
        self.job, self.host, self.replicas = job, host, replicas
        self._scale, self._deferred = scale * job.compute_scale, []
        self._work, self._stalls = {}, Staller(job, host)
        self.after_block = self.after_block_backward = lambda: None
        self.after_optimizer = lambda: None
        self.before_layer = lambda layer: None
        self.on_gradient = lambda share: None

    @property
    def scale(self):
        """Multiplies the work of this step's kernels."""
        step = len(self.host.steps)
        if step not in self._work:
            self._work[step] = self.job.work_factors(step)[self.host.rank // self.job.replica_size]
        return self._scale * self._work[step]

    def label(self, name):
        return self.host.range(name) if self.job.labels else nullcontext()

    def forward_pass(self):
        for layer in range(self.job.layers):
            self.forward_layer(layer)

    def backward_pass(self):
        for _ in range(self.job.layers):
            self.backward_layer()

    def forward_layer(self, layer):
        self.before_layer(layer)
        self._stalls.before_layer(layer)
        for name, operators in BLOCKS.items():
            with self.label(name):
                self.forward_block(operators)
                self.after_block()
                self.compute("aten::add", ADD, 20)
            if self.job.statistics:
                self._statistics()
        if layer == self.job.sync_after_layer:
            self.log_activations()

    def forward_block(self, operators):
        for operator in operators:
            self.forward_operator(operator)

    def forward_operator(self, operator):
        self.compute(operator.name, operator.kernel, operator.us)

    def metrics(self, late):
        """One of the two places at which the job can compute its metrics."""
        if self.job.metrics_ms and late == self.job.metrics_late:
            with self.host.range("metrics"):
                for _ in range(4):
                    launch(self.host, "aten::topk", _TOP_K, 250 * self.job.metrics_ms)

    def log_activations(self):
        with self.host.range("log_activations"):
            launch(self.host, "aten::max", REDUCE, 10, grid=8)
            item(self.host, wait=not self.job.sync_removed)
            self.host.work(1000 * self.job.log_ms)

    def backward_layer(self):
        for operators in reversed(BLOCKS.values()):
            for operator in reversed(operators):
                if operator is NORM:
                    self.after_block_backward()
                self.backward_node(operator, operators)

    def backward_node(self, operator, block):
        with autograd_node(self.host, operator.node), self.host.op(operator.node):
            self.backward_operator(operator, block)
        self.accumulate_gradient(operator)

    def accumulate_gradient(self, operator):
        if operator.weights:
            with autograd_node(self.host, "torch::autograd::AccumulateGrad"):
                self.on_gradient(operator.weights)

    def backward_operator(self, operator, block):
        for each in operator.backward:
            self.compute(*each)

    def captured_layer(self):
        """A layer's forward kernels as a CUDA graph replays them, with no host work."""
        for operators in BLOCKS.values():
            for operator in operators:
                self.captured(operator.kernel, operator.us)
            self.after_block()

    def captured(self, kernel, us):
        self.host.launch(kernel, us * self.scale, self._grid(us))

    def load_batch(self):
        host = self.host
        host.work(10)
        with host.range("enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"):
            host.work(200 + 1000 * self.job.slow_loader.get(host.rank, 0))
        with host.op("aten::to"), host.op("aten::_to_copy"), host.op("aten::copy_"):
            host.work(10)
            host.copy("HtoD", MB // 4)

    def loss(self):
        launch(self.host, "aten::cross_entropy_loss", _LOSS, 80)

    @contextmanager
    def backward(self):
        with self.label("backward"), self.host.on_autograd_thread():
            yield

    def finish_step(self, layers, share=1.0):
        """The optimiser, for this rank's `share` of each layer."""
        host = self.host
        host.work(15)
        with host.range("Optimizer.step#AdamW.step"):
            host.work(80)
            with host.op("aten::_fused_adamw_"):
                for _ in range(layers):
                    host.work(10)
                    host.launch(_ADAM, 5 + 4 * self.job.layer_mb * share, grid=320)
        self.after_optimizer()
        with host.range("Optimizer.zero_grad#AdamW.zero_grad"):
            host.work(30)
        while self._deferred:
            host.wait(self._deferred.pop())
        if self.job.sync_each_step:
            item(host)
        self._stalls.after_step()

    def compute(self, op, kernel, us):
        """Launches a kernel that grows with the batch."""
        launch(self.host, op, kernel, self._kernel_us(kernel, us), self._grid(us))

    def _kernel_us(self, kernel, us):
        job, host = self.job, self.host
        replicas = job.ranks // job.replica_size
        is_long = "flash" in kernel and host.rank // job.replica_size == len(host.steps) % replicas
        return us * self.scale * (job.long_sequence if is_long else 1)

    def _statistics(self):
        how, size = self.job.statistics, round(self.job.statistics_mb * MB)
        with self.host.range("statistics"):
            launch(self.host, "aten::sum", REDUCE, 6, grid=8)
            if how == "blocking":
                self.replicas.collective("all_reduce", size)
            elif how == "deferred":
                self._deferred.append(self.replicas.collective("all_reduce", size, async_op=True))

    def _grid(self, us):
        return max(1, round(8.3 * us * self.scale))
