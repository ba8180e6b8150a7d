"""RMS norm as a CuPy raw kernel: sound, and with a planted fault in the tail mask.

Run on a GPU: python examples/cupy_rms_norm.py
"""

import cupy

import diffcheck

THREADS = 128
# One block for each row. Each thread sums every 128th square, and the block then adds up its threads' sums.
KERNEL = cupy.RawKernel(
    r"""
    extern "C" __global__ void rms_norm(const float* x, const float* weight, float* y, int n, int summed, double eps) {
        __shared__ double sums[128];
        const long long row = (long long)blockIdx.x * n;
        double sum = 0;
        for (int i = threadIdx.x; i < summed; i += 128) sum += (double)x[row + i] * x[row + i];
        sums[threadIdx.x] = sum;
        for (int half = 64; half > 0; half /= 2) {
            __syncthreads();
            if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
        }
        __syncthreads();
        const double scale = 1 / sqrt(sums[0] / n + eps);
        for (int i = threadIdx.x; i < n; i += 128) y[row + i] = (float)(x[row + i] * scale * weight[i]);
    }
    """,
    "rms_norm",
)


def launch(x, weight, eps, summed):
    y, n = cupy.empty(x.shape, x.dtype), x.shape[-1]
    if y.size:
        arrays = (cupy.ascontiguousarray(x), cupy.ascontiguousarray(weight), y)
        KERNEL((y.size // n,), (THREADS,), (*arrays, cupy.int32(n), cupy.int32(summed), cupy.float64(eps)))
    return y


def sound(x, weight, eps):
    return launch(x, weight, eps, summed=x.shape[-1])


def faulty(x, weight, eps):
    n = x.shape[-1]
    return launch(x, weight, eps, summed=n - n % THREADS or n)  # a last, partial tile is masked out of the sum


if __name__ == "__main__":
    settings = {"like": "rms_norm", "framework": "cupy", "dtypes": "float32"}
    print(diffcheck.assert_correct(sound, **settings))
    print(diffcheck.check(faulty, **settings).findings[0])
