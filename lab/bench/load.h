/* What the load programs share: their arguments, their offsets, their clock and their output. */
#include <err.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

struct load {
    bool writes, is_random;
    size_t block_bytes, depth;
    double seconds;
    uint64_t blocks; /* in the file */
    uint64_t turn;   /* how many offsets this copy has given out */
};

static inline double seconds_on(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

/* The command line is FILE PATTERN BLOCK_BYTES DEPTH SECONDS, with fio's words for the pattern. */
static inline struct load read_arguments(int count, char **words) {
    if (count != 6 || atol(words[3]) < 1 || atol(words[4]) < 1)
        errx(2, "needs FILE read|write|randread|randwrite BLOCK_BYTES DEPTH SECONDS");
    bool is_random = strncmp(words[2], "rand", 4) == 0;
    return (struct load){
        .writes = strcmp(words[2] + (is_random ? 4 : 0), "write") == 0,
        .is_random = is_random,
        .block_bytes = (size_t)atol(words[3]),
        .depth = (size_t)atol(words[4]),
        .seconds = atof(words[5]),
    };
}

static inline void set_file_size(struct load *load, uint64_t bytes) {
    load->blocks = bytes / load->block_bytes;
    if (load->blocks == 0) errx(1, "the file holds less than one block");
}

static inline uint64_t next_offset(struct load *load) {
    uint64_t block = load->turn++;
    if (load->is_random) {
        block *= 0x9e3779b97f4a7c15u;
        block = (block ^ block >> 32) * 0xd6e8feb86659fd93u >> 16;
    }
    return block % load->blocks * load->block_bytes;
}

/* Whole pages, already mapped: the kernel copies to an unaligned address far more slowly. */
static inline char *pages(size_t bytes) {
    char *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) err(1, "mmap");
    return memset(memory, 'w', bytes);
}

/* One line of JSON. */
static inline void report(uint64_t operations, double seconds, double cpu_seconds) {
    printf("{\"operations\": %llu, \"seconds\": %f, \"cpu_seconds\": %f}\n",
           (unsigned long long)operations, seconds, cpu_seconds);
}
