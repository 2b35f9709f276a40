/* What it costs to make cached bytes ready for an RDMA Write: a copy into registered memory, or a
 * mapping that is registered for the one transfer. With no RDMA device, only the mapping is timed.
 *
 *   cc -O2 lab/bench/registration.c -libverbs && ./a.out CACHED_FILE */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static void lend(int file, off_t offset, size_t bytes, struct ibv_pd *domain) {
    void *pages = mmap(NULL, bytes, PROT_READ, MAP_SHARED | MAP_POPULATE, file, offset);
    if (pages == MAP_FAILED) err(1, "mmap");
    if (domain) {
        struct ibv_mr *region = ibv_reg_mr(domain, pages, bytes, 0);
        if (!region) err(1, "register");
        ibv_dereg_mr(region);
    }
    munmap(pages, bytes);
}

int main(int count, char **words) {
    int file = count == 2 ? open(words[1], O_RDONLY) : -1;
    if (file < 0) errx(2, "usage: registration CACHED_FILE");
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_pd *domain = devices && *devices ? ibv_alloc_pd(ibv_open_device(*devices)) : NULL;
    off_t end = lseek(file, 0, SEEK_END);
    for (off_t bytes = 4096; bytes <= 1 << 20 && bytes <= end; bytes *= 16) {
        char *buffer = aligned_alloc(4096, (size_t)bytes);
        off_t transfers = end / bytes < 2000 ? end / bytes : 2000;
        double began = microseconds();
        for (off_t index = 0; index < transfers; index++)
            if (pread(file, buffer, (size_t)bytes, index * bytes) != bytes) err(1, "read");
        double copied = microseconds();
        for (off_t index = 0; index < transfers; index++) lend(file, index * bytes, (size_t)bytes, domain);
        printf("%4ld KiB: copy %.1f us, %s %.1f us\n", bytes >> 10, (copied - began) / (double)transfers,
               domain ? "map and register" : "map alone", (microseconds() - copied) / (double)transfers);
        free(buffer);
    }
}
