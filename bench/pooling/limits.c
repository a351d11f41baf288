/* Move memory and do next to nothing with it. One thread needs several streams to keep the memory busy. */
#include <stdint.h>
#include <string.h>
#ifdef __linux__
#include <sys/mman.h>
#endif

typedef uint64_t words __attribute__((vector_size(32), aligned(1)));

#define DEFINE_READ(streams)                                                                  \
    uint64_t read##streams(const words *x, int64_t bytes, int64_t threads) {                  \
        const int64_t blocks = threads == 1 ? 1 : 4 * threads;                                \
        int64_t step = bytes / 64 / streams / blocks * 2;                                     \
        if (step % 64 == 0 && step) step -= 2; /* or the streams share the cache's sets */    \
        uint64_t seen = 0;                                                                    \
        _Pragma("omp parallel for if (threads > 1) schedule(dynamic) reduction(| : seen)")    \
        for (int64_t block = 0; block < blocks; block++) {                                    \
            const words *start = x + block * streams * step;                                  \
            words any = {0};                                                                  \
            for (int64_t j = 0; j < step; j++) {                                              \
                words these = {0};                                                            \
                for (int k = 0; k < streams; k++) these |= start[k * step + j];               \
                any |= these;                                                                 \
            }                                                                                 \
            seen |= any[0] | any[1] | any[2] | any[3];                                        \
        }                                                                                     \
        for (int64_t j = blocks * streams * step * 4; j < bytes / 8; j++)                     \
            seen |= ((const uint64_t *)x)[j];                                                 \
        return seen;                                                                          \
    }

DEFINE_READ(4)
DEFINE_READ(8)
DEFINE_READ(12)

/* Write new memory, whose pages the system must supply, and ask for huge ones as the pool does. */
void fill(char *x, int64_t bytes, int64_t threads) {
    const int64_t page = 1 << 21, skip = -(uintptr_t)x % page;
#ifdef MADV_HUGEPAGE
    if (bytes >= 2 * page) madvise(x + skip, (bytes - skip) / page * page, MADV_HUGEPAGE);
#endif
#pragma omp parallel for if (threads > 1) schedule(dynamic)
    for (int64_t at = skip - page; at < bytes; at += page) {
        const int64_t start = at < 0 ? 0 : at, stop = at + page < bytes ? at + page : bytes;
        memset(x + start, 1, stop - start);
    }
}
