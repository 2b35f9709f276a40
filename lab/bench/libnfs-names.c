/* Creates, examines, lists or deletes empty files in a folder of an NFS server, one call at a
 * time, through libnfs. It mounts, prints an empty line, and starts when its input closes, so
 * that several can start together. */
#include "load.h"

#include <fcntl.h>
#include <sys/time.h>

#include <nfsc/libnfs.h>

static int create(struct nfs_context *nfs, const char *name) {
    struct nfsfh *file;
    int error = nfs_create(nfs, name, O_EXCL, 0644, &file);
    return error ? error : nfs_close(nfs, file);
}

static int examine(struct nfs_context *nfs, const char *name) {
    return nfs_stat64(nfs, name, &(struct nfs_stat_64){0});
}

static void list(struct nfs_context *nfs, long files) {
    struct nfsdir *folder;
    long seen = 0;
    if (nfs_opendir(nfs, "/", &folder)) errx(1, "list: %s", nfs_get_error(nfs));
    for (struct nfsdirent *entry; (entry = nfs_readdir(nfs, folder));) seen += entry->name[0] != '.';
    if (seen != files) errx(1, "listed %ld files of %ld", seen, files);
}

int main(int count, char **words) {
    if (count != 4) errx(2, "needs FOLDER_URL create|stat|list|delete FILES");
    const char *action = words[2];
    long files = atol(words[3]);
    int (*act)(struct nfs_context *, const char *) = !strcmp(action, "create") ? create
                                                     : !strcmp(action, "stat") ? examine
                                                                               : nfs_unlink;
    struct nfs_context *nfs = nfs_init_context();
    struct nfs_url *url = nfs_parse_url_dir(nfs, words[1]);
    if (!url || nfs_mount(nfs, url->server, url->path)) errx(1, "%s", nfs_get_error(nfs));
    putchar('\n');
    fflush(stdout);
    getchar();

    double began = seconds_on(CLOCK_MONOTONIC), cpu = seconds_on(CLOCK_PROCESS_CPUTIME_ID);
    if (!strcmp(action, "list")) {
        list(nfs, files);
    } else {
        for (long index = 0; index < files; index++) {
            char name[32];
            snprintf(name, sizeof name, "/file-%08ld", index);
            if (act(nfs, name)) errx(1, "%s %s: %s", action, name, nfs_get_error(nfs));
        }
    }
    report((uint64_t)files, seconds_on(CLOCK_MONOTONIC) - began,
           seconds_on(CLOCK_PROCESS_CPUTIME_ID) - cpu);
    return 0;
}
