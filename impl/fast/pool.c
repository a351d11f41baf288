/* The three pools on the CPU: one pass over the mask, then one over the tokens that it selects.
 *
 * C99 with the vector types of GCC and Clang. Never build it with -ffast-math: real tokens may hold NaN.
 */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#ifdef __F16C__
#include <immintrin.h>
#endif
#ifdef __linux__
#include <sys/mman.h>
#endif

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
    STREAMS = 6,            /* distant places that a thread reads at once: one cannot keep the memory busy */
    AHEAD = 256,            /* bytes that each stream is fetched ahead */
    LISTED = 2048,          /* positions of the mask that are turned into addresses at a time */
    WIDEST = 4096,          /* columns at a time, so that their sums stay in the first-level cache */
    TASKS = 16,             /* rows are cut until a batch has about this many tasks */
    HUGE_PAGE = 1 << 21,
};

static const int64_t SIZES[] = {2, 2, 4, 8};
static double zeros[WIDEST]; /* stands in for the streams that have ended */

#define MIN(a, b) ((a) < (b) ? (a) : (b))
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

#define ALL_STREAMS(f) (((f(0) + f(1)) + (f(2) + f(3))) + (f(4) + f(5)))
#define DOUBLES(k) *(const doubles *)(x[k] + at)
#define FLOATS(k) *(const floats *)(x[k] + at)
#define EVEN(k) widen(dtype, *(const bits *)(x[k] + at) << 16)
#define ODD(k) widen(dtype, *(const bits *)(x[k] + at))
#define LOWER(k) _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(x[k] + at)))
#define UPPER(k) _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(x[k] + at + 16)))

/* Add 32 bytes of each stream. To need no shuffle, half precision keeps 8 even columns, then 8 odd ones,
 * unless the processor converts float16 itself.
 */
INLINE void add_vector(enum dtype dtype, char *restrict sums, const char *const *x, int64_t at) {
    if (dtype == FLOAT64) {
        *(doubles *)(sums + at) += ALL_STREAMS(DOUBLES);
    } else if (dtype == FLOAT32) {
        *(floats *)(sums + at) += ALL_STREAMS(FLOATS);
#ifdef __F16C__
    } else if (dtype == FLOAT16) {
        const floats lower = ALL_STREAMS(LOWER), upper = ALL_STREAMS(UPPER);
        *(floats *)(sums + 2 * at) += lower;
        *(floats *)(sums + 2 * at + 32) += upper;
#endif
    } else {
        const floats even = ALL_STREAMS(EVEN), odd = ALL_STREAMS(ODD);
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
#ifdef __F16C__
    } else if (dtype == FLOAT16) {
        const floats lower = *(floats *)(sums + 2 * at), upper = *(floats *)(sums + 2 * at + 32);
        _mm_storeu_si128((__m128i *)(sums + at), _mm256_cvtps_ph(lower / (float)count, 0));
        _mm_storeu_si128((__m128i *)(sums + at + 16), _mm256_cvtps_ph(upper / (float)count, 0));
#endif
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

/* Where "cls" or "last" reads. */
static int64_t end_of(const struct call *c, int64_t b) {
    int64_t t = c->how == CLS ? 0 : c->length - 1;
    if (c->how == CLS)
        while (t < c->length - 1 && !is_real(c, b, t)) t++;
    else
        while (t > 0 && !is_real(c, b, t)) t--;
    return t;
}

static int64_t count_of(const struct call *c, int64_t b) {
    int64_t count = 0;
    for (int64_t t = 0; t < c->length; t++) count += is_real(c, b, t);
    return count;
}

/* The bytes that hold the sums of so many columns: whole cache lines of a token, in at least float32. */
INLINE int64_t sums_bytes(enum dtype dtype, int64_t columns) {
    return (columns + 31) / 32 * 32 * (dtype == FLOAT64 ? 8 : 4);
}

/* Sum some columns of row b's real tokens in [t, stop), and return their number. */
INLINE int64_t sum(enum dtype dtype, const struct call *c, char *sums, int64_t b, int64_t t, int64_t stop,
                   int64_t j, int64_t columns) {
    const int64_t size = SIZES[dtype];
    const char *row = c->h + (b * c->row_stride + j) * size, *tokens[LISTED], *x[STREAMS];
    int64_t count = 0;
    memset(sums, 0, sums_bytes(dtype, columns));
    while (t < stop) {
        int64_t n = 0;
        for (const int64_t end = MIN(stop, t + LISTED); t < end; t++) {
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
    return count;
}

/* Tasks */

/* Where rows are too few to keep threads busy, each is cut into parts, whose sums wait in `partial`. */
struct job {
    struct call call;
    int64_t parts;
    char *partial;
};

INLINE int64_t start_of(const struct job *job, int64_t part) { return job->call.length * part / job->parts; }

static int copy_end(const struct job *job, int64_t b) {
    const struct call *c = &job->call;
    const int64_t size = SIZES[c->dtype], bytes = c->width * size;
    memcpy(c->out + b * bytes, c->h + (b * c->row_stride + end_of(c, b) * c->token_stride) * size, bytes);
    return faults_of(c, b);
}

INLINE int mean_as(enum dtype dtype, const struct job *job, int64_t task) {
    const struct call *c = &job->call;
    const int64_t b = task / job->parts, part = task % job->parts, size = SIZES[dtype];
    char sums[WIDEST * 8] __attribute__((aligned(64)));
    for (int64_t j = 0; j < c->width; j += WIDEST) {
        const int64_t columns = MIN(WIDEST, c->width - j);
        const int64_t count = sum(dtype, c, sums, b, start_of(job, part), start_of(job, part + 1), j, columns);
        if (job->parts > 1) {
            char *kept = job->partial + task * sums_bytes(dtype, c->width) + sums_bytes(dtype, j);
            memcpy(kept, sums, sums_bytes(dtype, columns));
        } else {
            for (int64_t at = 0; at < columns * size; at += 32) divide(dtype, sums, at, count);
            memcpy(c->out + (b * c->width + j) * size, sums, columns * size);
        }
    }
    return part ? 0 : faults_of(c, b);
}

/* The dtype is a constant in each call, so each gets a loop of its own. */
static int mean(const struct job *job, int64_t task) {
    switch (job->call.dtype) {
    case FLOAT16: return mean_as(FLOAT16, job, task);
    case BFLOAT16: return mean_as(BFLOAT16, job, task);
    case FLOAT32: return mean_as(FLOAT32, job, task);
    default: return mean_as(FLOAT64, job, task);
    }
}

static int join_parts(const struct job *job, int64_t b) {
    const struct call *c = &job->call;
    const int64_t step = sums_bytes(c->dtype, c->width), bytes = c->width * SIZES[c->dtype];
    const int64_t count = count_of(c, b);
    char *sums = job->partial + b * job->parts * step;
    for (const char *part = sums + step; part < sums + job->parts * step; part += step)
        for (int64_t at = 0; at < step; at += 32)
            if (c->dtype == FLOAT64) *(doubles *)(sums + at) += *(const doubles *)(part + at);
            else *(floats *)(sums + at) += *(const floats *)(part + at);
    for (int64_t at = 0; at < bytes; at += 32) divide(c->dtype, sums, at, count);
    memcpy(c->out + b * bytes, sums, bytes);
    return 0;
}

static int spread_part(const struct job *job, int64_t task) {
    const struct call *c = &job->call;
    const int64_t b = task / job->parts, part = task % job->parts, size = SIZES[c->dtype];
    const int64_t count = c->how == MEAN ? count_of(c, b) : 1, end = c->how == MEAN ? -1 : end_of(c, b);
    const char *x[STREAMS];
    char share[WIDEST * 8] __attribute__((aligned(64)));
    for (int64_t j = 0; j < c->width; j += WIDEST) {
        const int64_t columns = MIN(WIDEST, c->width - j), bytes = columns * size;
        for (int k = 0; k < STREAMS; k++) x[k] = k ? (char *)zeros : c->h + (b * c->row_stride + j) * size;
        add(c->dtype, memset(share, 0, sums_bytes(c->dtype, columns)), x, bytes);
        for (int64_t at = 0; at < bytes; at += 32) divide(c->dtype, share, at, count);
        for (int64_t t = start_of(job, part), stop = start_of(job, part + 1); t < stop; t++) {
            const int read = c->how == MEAN ? is_real(c, b, t) : t == end;
            memcpy(c->out + ((b * c->length + t) * c->width + j) * size, read ? share : (char *)zeros, bytes);
        }
    }
    return 0;
}

/* Batches */

/* This depends on the shape alone, so the order of additions does not change with the number of threads. */
static int64_t parts_of(const struct call *c) {
    const int64_t worthwhile = c->length * c->width * SIZES[c->dtype] / (2 * c->thread_bytes);
    return worthwhile ? MIN(MIN(worthwhile, c->length), (TASKS + c->rows - 1) / c->rows) : 1;
}

/* Run the tasks, which together move so many tokens, and return their faults. */
static int run(int (*task)(const struct job *, int64_t), const struct job *job, int64_t tasks, int64_t tokens) {
    const struct call *c = &job->call;
    int faults = 0;
    if (c->threads == 1 || tasks == 1 || tokens * c->width * SIZES[c->dtype] < 2 * c->thread_bytes) {
        for (int64_t i = 0; i < tasks; i++) faults |= task(job, i);
        return faults;
    }
    /* Always all of torch's threads: OpenMP ends and restarts threads when a team changes its size. */
#pragma omp parallel for num_threads(c->threads) schedule(dynamic, tasks / (32 * c->threads) + 1) \
    reduction(| : faults)
    for (int64_t i = 0; i < tasks; i++) faults |= task(job, i);
    return faults;
}

/* The forward pass. Fills out, whatever the mask's faults, and returns them. */
int pool(const struct call *c) {
    struct job job = {*c, parts_of(c), NULL};
    if (c->how != MEAN) return run(copy_end, &job, c->rows, c->rows);
    if (job.parts > 1) job.partial = malloc(c->rows * job.parts * sums_bytes(c->dtype, c->width));
    if (!job.partial) job.parts = 1;
    const int faults = run(mean, &job, c->rows * job.parts, c->rows * c->length);
    if (job.partial) run(join_parts, &job, c->rows, c->rows * job.parts);
    free(job.partial);
    return faults;
}

/* The backward pass: h is the result's gradient, [rows, width], and out the states', [rows, length, width]. */
int spread(const struct call *c) {
#ifdef MADV_HUGEPAGE
    /* Fresh memory costs a fault for each page, which is most of the time. NumPy gives the same advice. */
    const uintptr_t bytes = c->rows * c->length * c->width * SIZES[c->dtype], skip = -(uintptr_t)c->out % HUGE_PAGE;
    if (bytes >= 2 * HUGE_PAGE) madvise(c->out + skip, (bytes - skip) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
#endif
    const struct job job = {*c, parts_of(c), NULL};
    return run(spread_part, &job, c->rows * job.parts, c->rows * c->length);
}
