/* Reads or overwrites one file of an NFS server through libnfs. Writes are not committed. */
#include "libnfs-load.h"

#include <fcntl.h>

struct run {
    struct load load;
    struct nfsfh *file;
    char *data;
    uint64_t answered;
};

static void count_reply(int bytes, struct nfs_context *nfs, void *data, void *context) {
    struct run *run = context;
    (void)data;
    if (bytes != (int)run->load.block_bytes) errx(1, "result %d: %s", bytes, nfs_get_error(nfs));
    run->answered++;
}

static int call(struct nfs_context *nfs, struct run *run) {
    uint64_t offset = next_offset(&run->load), size = run->load.block_bytes;
    if (run->load.writes)
        return nfs_pwrite_async(nfs, run->file, offset, size, run->data, count_reply, run);
    return nfs_pread_async(nfs, run->file, offset, size, count_reply, run);
}

int main(int count, char **words) {
    struct run run = {.load = read_arguments(count, words)};
    struct load *load = &run.load;
    struct nfs_context *nfs = nfs_init_context();
    struct nfs_url *url = nfs_parse_url_full(nfs, words[1]);
    struct nfs_stat_64 found;
    if (!url || nfs_mount(nfs, url->server, url->path) ||
        nfs_open(nfs, url->file, O_RDWR, &run.file) || nfs_fstat64(nfs, run.file, &found))
        errx(1, "%s: %s", words[1], nfs_get_error(nfs));
    set_file_size(load, found.nfs_size);
    run.data = pages(load->block_bytes);

    double began = seconds_on(CLOCK_MONOTONIC), cpu = seconds_on(CLOCK_PROCESS_CPUTIME_ID);
    for (;;) {
        if (seconds_on(CLOCK_MONOTONIC) - began < load->seconds) {
            while (load->turn - run.answered < load->depth)
                if (call(nfs, &run)) errx(1, "%s", nfs_get_error(nfs));
        } else if (run.answered == load->turn) {
            break;
        }
        take_a_turn(nfs);
    }
    report(run.answered, seconds_on(CLOCK_MONOTONIC) - began,
           seconds_on(CLOCK_PROCESS_CPUTIME_ID) - cpu);
    return 0;
}
