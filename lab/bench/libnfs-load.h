/* What the load programs on libnfs share. */
#include "load.h"

#include <poll.h>
#include <sys/time.h>

#include <nfsc/libnfs.h>

#define SILENCE_LIMIT_MS 20000

/* Waits for the socket, then sends queued calls and runs the callbacks of answered ones. */
static inline void take_a_turn(struct nfs_context *nfs) {
    struct pollfd ready = {.fd = nfs_get_fd(nfs), .events = (short)nfs_which_events(nfs)};
    if (poll(&ready, 1, SILENCE_LIMIT_MS) != 1) errx(1, "the server has gone silent");
    if (nfs_service(nfs, ready.revents)) errx(1, "%s", nfs_get_error(nfs));
}
