# Installs the programs that the tests drive, where they are missing. Sourced by .ci/run.

tools="${XDG_CACHE_HOME:-$HOME/.cache}/overlaptrace-ci"

conda_install() {
    local prefix=$1
    shift
    if ! command -v micromamba >/dev/null; then
        echo "error: installing $* needs micromamba on PATH." >&2
        exit 2
    fi
    rm -rf "$prefix"
    micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge "$@"
}

if [[ -z "${CHROMIUM:-}" ]] && ! command -v chromium >/dev/null; then
    as_root=$([[ $EUID -eq 0 ]] || echo sudo)
    $as_root apt-get update --quiet
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install --yes --quiet chromium
fi

# Debian has no geckodriver, so both come from conda-forge.
if [[ -z "${FIREFOX:-}" || -z "${GECKODRIVER:-}" ]]; then
    [[ -x "$tools/firefox/bin/geckodriver" ]] || conda_install "$tools/firefox" firefox geckodriver
    export FIREFOX="$tools/firefox/bin/FirefoxApp/firefox"
    export GECKODRIVER="$tools/firefox/bin/geckodriver"
fi

# The Nsight Compute package bundles an nsys that works without a GPU.
bundled_nsys() { compgen -G "$tools/nsys/nsight-compute-*/host/target-linux-*/nsys" | head -n 1; }
if [[ -z "${OVERLAPTRACE_NSYS:-}" ]]; then
    [[ -n "$(bundled_nsys)" ]] || conda_install "$tools/nsys" --no-deps nsight-compute
    OVERLAPTRACE_NSYS=$(bundled_nsys)
    export OVERLAPTRACE_NSYS
fi

# NCCL writes its NVTX payloads without a GPU too.
if [[ -z "${OVERLAPTRACE_TESTS_NCCL:-}" ]]; then
    export OVERLAPTRACE_TESTS_NCCL="$tools/nccl/nvidia/nccl/lib/libnccl.so.2"
    [[ -f "$OVERLAPTRACE_TESTS_NCCL" ]] ||
        python3 -m pip install --quiet --no-deps --upgrade --target "$tools/nccl" nvidia-nccl-cu13
fi

# NVRTC compiles the kernel of --emulate without a GPU.
if [[ -z "${OVERLAPTRACE_TESTS_NVRTC:-}" ]]; then
    export OVERLAPTRACE_TESTS_NVRTC="$tools/nvrtc/nvidia/cu13/lib/libnvrtc.so.13"
    [[ -f "$OVERLAPTRACE_TESTS_NVRTC" ]] ||
        python3 -m pip install --quiet --no-deps --upgrade --target "$tools/nvrtc" "nvidia-cuda-nvrtc==13.*"
fi

if ! command -v actionlint >/dev/null; then
    [[ -x "$tools/lint/bin/actionlint" ]] || conda_install "$tools/lint" actionlint shellcheck
    export PATH="$PATH:$tools/lint/bin"
fi
