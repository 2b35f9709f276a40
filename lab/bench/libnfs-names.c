/* Creates, examines, lists or deletes empty files in a folder of an NFS server through libnfs, with
 * DEPTH files under way at once. It mounts, prints an empty line, and starts when its input closes,
 * so that several can start together. */
#include "libnfs-load.h"

#include <fcntl.h>

static long finished;

static void finish(int error, struct nfs_context *nfs, void *result, void *context) {
    (void)result, (void)context;
    if (error) errx(1, "%s", nfs_get_error(nfs));
    finished++;
}

static void close_new_file(int error, struct nfs_context *nfs, void *file, void *context) {
    if (error || nfs_close_async(nfs, file, finish, context)) errx(1, "%s", nfs_get_error(nfs));
}

static int start(struct nfs_context *nfs, const char *action, long index) {
    char name[32];
    snprintf(name, sizeof name, "/file-%08ld", index);
    if (!strcmp(action, "create")) return nfs_create_async(nfs, name, O_EXCL, 0644, close_new_file, NULL);
    if (!strcmp(action, "stat")) return nfs_stat64_async(nfs, name, finish, NULL);
    return nfs_unlink_async(nfs, name, finish, NULL);
}

static void list(struct nfs_context *nfs, long files) {
    struct nfsdir *folder;
    if (nfs_opendir(nfs, "/", &folder)) errx(1, "list: %s", nfs_get_error(nfs));
    for (struct nfsdirent *entry; (entry = nfs_readdir(nfs, folder));) finished += entry->name[0] != '.';
    if (finished != files) errx(1, "listed %ld files of %ld", finished, files);
}

int main(int count, char **words) {
    if (count != 5) errx(2, "needs FOLDER_URL create|stat|list|delete FILES DEPTH");
    const char *action = words[2];
    long files = atol(words[3]), depth = atol(words[4]);
    struct nfs_context *nfs = nfs_init_context();
    struct nfs_url *url = nfs_parse_url_dir(nfs, words[1]);
    if (!url || nfs_mount(nfs, url->server, url->path)) errx(1, "%s", nfs_get_error(nfs));
    putchar('\n');
    fflush(stdout);
    getchar();

    double began = seconds_on(CLOCK_MONOTONIC), cpu = seconds_on(CLOCK_PROCESS_CPUTIME_ID);
    if (!strcmp(action, "list")) list(nfs, files);
    for (long started = 0; finished < files; take_a_turn(nfs))
        while (started < files && started - finished < depth)
            if (start(nfs, action, started++)) errx(1, "%s: %s", action, nfs_get_error(nfs));
    report((uint64_t)files, seconds_on(CLOCK_MONOTONIC) - began,
           seconds_on(CLOCK_PROCESS_CPUTIME_ID) - cpu);
    return 0;
}
