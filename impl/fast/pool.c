/* The three pools on the CPU: one pass over the mask, then one over the tokens that it selects.
 *
 * C99 with the vector types of GCC and Clang. Never build it with -ffast-math: real tokens may hold NaN.
 */
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "pairs of half-precision numbers are read as little-endian"
#endif

enum how { CLS, MEAN, LAST };
enum dtype { FLOAT16, BFLOAT16, FLOAT32, FLOAT64 };
enum fault { NOT_BINARY = 1, EMPTY_ROW = 2 };

/* h is [rows, length, width], with strides in elements and a last stride of 1. No size is 0.
 * mask is a contiguous [rows, length] of integers of 1 or 8 bytes.
 * out is a contiguous [rows, width] in h's dtype.
 */
struct call {
    const char *h, *mask;
    char *out;
    int64_t how, dtype, rows, length, width, row_stride, token_stride, mask_size, threads, thread_bytes;
};

enum {
    STREAMS = 8,            /* distant places that a thread reads at once: one cannot keep the memory busy */
    AHEAD = 256,            /* bytes that each stream is fetched ahead */
    LISTED = 2048,          /* positions of the mask that are turned into addresses at a time */
    WIDEST = 4096,          /* columns in a task, so that their sums stay in the first-level cache */
    NARROWEST = 128,        /* a task reads whole cache lines */
};

static const int64_t SIZES[] = {2, 2, 4, 8};
static double zeros[WIDEST]; /* stands in for the streams that have ended */

#define INLINE static inline __attribute__((always_inline))
#define VECTOR __attribute__((vector_size(32), aligned(1), may_alias))
typedef float floats VECTOR;
typedef double doubles VECTOR;
typedef uint32_t bits VECTOR;
typedef int32_t signed_bits VECTOR;

/* Sums */

/* The half-precision numbers in the upper 16 bits of each lane. */
INLINE floats widen(enum dtype dtype, bits x) {
    if (dtype == BFLOAT16) return (floats)(x & 0xffff0000);
    /* Move the fields into place, then correct the exponent's bias. Infinity and NaN keep a full exponent. */
    x = (bits)((signed_bits)x >> 3) & 0x8fffe000;
    return (floats)(x | ((bits)((x & 0x0f800000) == 0x0f800000) & 0x70000000)) * 0x1p112f;
}

#define CHOOSE(condition, a, b) (((bits)(condition) & (a)) | (~(bits)(condition) & (b)))

/* The nearest half-precision numbers, ties to even, in the lower 16 bits of each lane. */
INLINE bits narrow(enum dtype dtype, floats value) {
    const bits x = (bits)value, size = x & 0x7fffffff;
    if (dtype == BFLOAT16) return CHOOSE(value != value, 0x7fc0, (x + 0x7fff + (x >> 16 & 1)) >> 16);
    const bits normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    const bits subnormal = (bits)((floats)size + 0.5f) - 0x3f000000; /* the last bit of 0.5 is worth 2^-24 */
    const bits rounded = CHOOSE((floats)size < 0x1p-14f, subnormal, CHOOSE(normal < 0x7c00, normal, 0x7c00));
    return CHOOSE(value != value, 0x7e00, rounded | (x >> 16 & 0x8000));
}

#define EIGHT(f) (((f(0) + f(1)) + (f(2) + f(3))) + ((f(4) + f(5)) + (f(6) + f(7))))
#define DOUBLES(k) *(const doubles *)(x[k] + at)
#define FLOATS(k) *(const floats *)(x[k] + at)
#define EVEN(k) widen(dtype, *(const bits *)(x[k] + at) << 16)
#define ODD(k) widen(dtype, *(const bits *)(x[k] + at))

/* Add 32 bytes of each stream. To need no shuffle, half precision keeps 8 even columns, then 8 odd ones. */
INLINE void add_vector(enum dtype dtype, char *restrict sums, const char *const *x, int64_t at) {
    if (dtype == FLOAT64) {
        *(doubles *)(sums + at) += EIGHT(DOUBLES);
    } else if (dtype == FLOAT32) {
        *(floats *)(sums + at) += EIGHT(FLOATS);
    } else {
        const floats even = EIGHT(EVEN), odd = EIGHT(ODD);
        *(floats *)(sums + 2 * at) += even;
        *(floats *)(sums + 2 * at + 32) += odd;
    }
}

/* Add one token of each stream, a cache line at a time. */
INLINE void add(enum dtype dtype, char *restrict sums, const char *const *x, int64_t bytes) {
    int64_t at = 0;
    for (; at + 64 <= bytes; at += 64) {
        for (int k = 0; k < STREAMS; k++) __builtin_prefetch(x[k] + at + AHEAD);
        add_vector(dtype, sums, x, at);
        add_vector(dtype, sums, x, at + 32);
    }
    if (at < bytes) { /* never read past a token's end */
        char ends[STREAMS][64] = {{0}}, *rest = sums + (SIZES[dtype] == 2 ? 2 * at : at);
        const char *copies[STREAMS];
        for (int k = 0; k < STREAMS; k++) copies[k] = memcpy(ends[k], x[k] + at, bytes - at);
        add_vector(dtype, rest, copies, 0);
        add_vector(dtype, rest, copies, 32);
    }
}

/* Divide the sums of 32 bytes of a token, and leave them at `at`, in its dtype. */
INLINE void divide(enum dtype dtype, char *sums, int64_t at, int64_t count) {
    if (dtype == FLOAT64) {
        *(doubles *)(sums + at) /= (double)count;
    } else if (dtype == FLOAT32) {
        *(floats *)(sums + at) /= (float)count;
    } else {
        const floats even = *(floats *)(sums + 2 * at), odd = *(floats *)(sums + 2 * at + 32);
        *(bits *)(sums + at) = narrow(dtype, even / (float)count) | narrow(dtype, odd / (float)count) << 16;
    }
}

/* Rows */

INLINE int is_real(const struct call *c, int64_t b, int64_t t) {
    const int64_t at = b * c->length + t;
    return c->mask_size == 8 ? ((const int64_t *)c->mask)[at] != 0 : c->mask[at] != 0;
}

static int faults_of(const struct call *c, int64_t b) {
    uint64_t wide = 0;
    uint8_t small = 0;
    if (c->mask_size == 8)
        for (int64_t t = 0; t < c->length; t++) wide |= ((const uint64_t *)c->mask)[b * c->length + t];
    else
        for (int64_t t = 0; t < c->length; t++) small |= c->mask[b * c->length + t];
    return (wide | small) > 1 ? NOT_BINARY : (wide | small) == 0 ? EMPTY_ROW : 0;
}

static void copy_end(const struct call *c, int64_t b) {
    const int64_t size = SIZES[c->dtype], bytes = c->width * size;
    int64_t t = c->how == CLS ? 0 : c->length - 1;
    if (c->how == CLS)
        while (t < c->length - 1 && !is_real(c, b, t)) t++;
    else
        while (t > 0 && !is_real(c, b, t)) t--;
    memcpy(c->out + b * bytes, c->h + (b * c->row_stride + t * c->token_stride) * size, bytes);
}

/* The mean of `columns` columns of row b, from column j. The order of its additions depends on the mask alone. */
INLINE void mean(enum dtype dtype, const struct call *c, int64_t b, int64_t j, int64_t columns) {
    const int64_t size = SIZES[dtype], sum_size = dtype == FLOAT64 ? 8 : 4;
    const char *row = c->h + (b * c->row_stride + j) * size, *tokens[LISTED], *x[STREAMS];
    char sums[WIDEST * 8] __attribute__((aligned(64)));
    memset(sums, 0, (columns + 31) / 32 * 32 * sum_size);
    int64_t count = 0;
    for (int64_t t = 0; t < c->length;) {
        int64_t n = 0;
        for (const int64_t end = c->length - t < LISTED ? c->length : t + LISTED; t < end; t++) {
            tokens[n] = row + t * c->token_stride * size;
            n += is_real(c, b, t);
        }
        const int64_t each = (n + STREAMS - 1) / STREAMS;
        for (int64_t i = 0; i < each; i++) {
            for (int k = 0; k < STREAMS; k++) x[k] = k * each + i < n ? tokens[k * each + i] : (char *)zeros;
            add(dtype, sums, x, columns * size);
        }
        count += n;
    }
    for (int64_t at = 0; at < columns * size; at += 32) divide(dtype, sums, at, count);
    memcpy(c->out + (b * c->width + j) * size, sums, columns * size);
}

/* Batches */

/* A task is a row, or `span` columns of one. Returns the faults of the row's mask. */
static int run_task(const struct call *c, int64_t b, int64_t j, int64_t span) {
    const int64_t columns = c->width - j < span ? c->width - j : span;
    const int faults = j ? 0 : faults_of(c, b);
    if (c->how != MEAN) copy_end(c, b);
    else if (c->dtype == FLOAT16) mean(FLOAT16, c, b, j, columns); /* a constant, so each gets its own loop */
    else if (c->dtype == BFLOAT16) mean(BFLOAT16, c, b, j, columns);
    else if (c->dtype == FLOAT32) mean(FLOAT32, c, b, j, columns);
    else mean(FLOAT64, c, b, j, columns);
    return faults;
}

/* Fills out, whatever the mask's faults, and returns them. */
int pool(const struct call *c) {
    const int64_t tokens = c->rows * (c->how == MEAN ? c->length : 1);
    const int64_t worthwhile = tokens * c->width * SIZES[c->dtype] / c->thread_bytes;
    const int64_t threads = worthwhile < 2 ? 1 : worthwhile < c->threads ? worthwhile : c->threads;

    int64_t span = c->width;
    if (c->how == MEAN) { /* cut the rows where they are too few to keep the threads busy */
        const int64_t cuts = (threads + c->rows - 1) / c->rows;
        span = (c->width + cuts * NARROWEST - 1) / (cuts * NARROWEST) * NARROWEST;
        if (span > WIDEST) span = WIDEST;
    }
    const int64_t spans = (c->width + span - 1) / span, tasks = c->rows * spans;
    int faults = 0;
    if (threads == 1) {
        for (int64_t i = 0; i < tasks; i++) faults |= run_task(c, i / spans, i % spans * span, span);
        return faults;
    }
    /* Always all of torch's threads: OpenMP ends and restarts threads when a team changes its size. */
#pragma omp parallel for num_threads(c->threads) schedule(dynamic, tasks / (32 * threads) + 1) reduction(| : faults)
    for (int64_t i = 0; i < tasks; i++) faults |= run_task(c, i / spans, i % spans * span, span);
    return faults;
}
