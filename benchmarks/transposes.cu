// A transpose with uncoalesced stores, one with bank conflicts, and one with neither.
#include <cuda_runtime.h>

constexpr int N = 8192, TILE = 32, ROWS = 8;

template <int PADDING>
__device__ void through_a_tile(const float* x, float* out) {
    __shared__ float tile[TILE][TILE + PADDING];
    int top = blockIdx.y * TILE, left = blockIdx.x * TILE;
    for (int k = threadIdx.y; k < TILE; k += ROWS)
        tile[k][threadIdx.x] = x[(top + k) * N + left + threadIdx.x];
    __syncthreads();
    for (int k = threadIdx.y; k < TILE; k += ROWS)
        out[(left + k) * N + top + threadIdx.x] = tile[threadIdx.x][k];
}

__global__ void scattered(const float* x, float* out) {
    int top = blockIdx.y * TILE, col = blockIdx.x * TILE + threadIdx.x;
    for (int k = threadIdx.y; k < TILE; k += ROWS)
        out[col * N + top + k] = x[(top + k) * N + col];
}

__global__ void conflicting(const float* x, float* out) { through_a_tile<0>(x, out); }

__global__ void mended(const float* x, float* out) { through_a_tile<1>(x, out); }

int main() {
    float *x, *out;
    cudaMalloc(&x, sizeof(float) * N * N);
    cudaMalloc(&out, sizeof(float) * N * N);
    dim3 blocks(N / TILE, N / TILE), threads(TILE, ROWS);
    scattered<<<blocks, threads>>>(x, out);
    conflicting<<<blocks, threads>>>(x, out);
    mended<<<blocks, threads>>>(x, out);
    return cudaDeviceSynchronize() != cudaSuccess;
}
