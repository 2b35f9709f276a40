/* The most that a file server could do over one loopback TCP connection: file I/O and socket I/O,
 * with no protocol. Both ends work out the same offsets, so a read is asked for with one byte, and
 * a write is its data, answered by one byte. Writes are not synced. */
#include "load.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

/* From this size on, sendfile beats a copy, and gathering operations into one call gains nothing. */
#define BULK_BYTES (64 * 1024)

/* One direction of the connection, in messages of one size. */
struct flow {
    int socket;
    size_t message_bytes, capacity;
    char *memory;
};

static struct flow open_flow(int socket, size_t message_bytes, size_t capacity) {
    return (struct flow){socket, message_bytes, capacity, pages(message_bytes * capacity)};
}

static void put(const struct flow *flow, size_t messages) {
    while (messages > 0) {
        size_t now = messages < flow->capacity ? messages : flow->capacity;
        ssize_t bytes = (ssize_t)(now * flow->message_bytes);
        if (write(flow->socket, flow->memory, (size_t)bytes) != bytes) err(1, "send");
        messages -= now;
    }
}

/* Returns how many whole messages came, or 0 once the other end has closed. */
static size_t get(const struct flow *flow) {
    size_t held = 0, limit = flow->message_bytes * flow->capacity;
    do {
        ssize_t bytes = recv(flow->socket, flow->memory + held, limit - held, held ? MSG_WAITALL : 0);
        if (bytes < 0) err(1, "receive");
        if (bytes == 0) return 0;
        held += (size_t)bytes;
        limit = (held + flow->message_bytes - 1) / flow->message_bytes * flow->message_bytes;
    } while (held < limit);
    return held / flow->message_bytes;
}

static void answer(struct load load, int file, struct flow calls, struct flow replies) {
    size_t size = load.block_bytes, count;
    bool sends_pages = !load.writes && size >= BULK_BYTES;
    while ((count = get(&calls)) > 0) {
        for (size_t call = 0; call < count; call++) {
            off_t offset = (off_t)next_offset(&load);
            ssize_t done;
            if (sends_pages) done = sendfile(replies.socket, file, &offset, size);
            else if (load.writes) done = pwrite(file, calls.memory + call * size, size, offset);
            else done = pread(file, replies.memory + call * size, size, offset);
            if (done != (ssize_t)size) err(1, "moved %zd bytes of %zu", done, size);
        }
        if (!sends_pages) put(&replies, count);
    }
}

static void ask(struct load load, struct flow calls, struct flow replies) {
    double began = seconds_on(CLOCK_MONOTONIC), cpu = seconds_on(CLOCK_PROCESS_CPUTIME_ID);
    uint64_t asked = load.depth, answered = 0;
    put(&calls, load.depth);
    while (answered < asked) {
        size_t count = get(&replies);
        if (count == 0) errx(1, "the serving process ended");
        answered += count;
        if (seconds_on(CLOCK_MONOTONIC) - began < load.seconds) {
            put(&calls, count);
            asked += count;
        }
    }
    report(answered, seconds_on(CLOCK_MONOTONIC) - began, seconds_on(CLOCK_PROCESS_CPUTIME_ID) - cpu);
}

static void connect_pair(int ends[2]) {
    struct sockaddr_in loopback = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {0}};
    struct sockaddr *address = (struct sockaddr *)&loopback;
    socklen_t size = sizeof loopback;
    int door = socket(AF_INET, SOCK_STREAM, 0);
    ends[0] = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(door, address, size) || listen(door, 1) || getsockname(door, address, &size) ||
        connect(ends[0], address, size) || (ends[1] = accept(door, NULL, NULL)) < 0)
        err(1, "loopback connection");
    for (int end = 0; end < 2; end++)
        if (setsockopt(ends[end], IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int))) err(1, "nodelay");
}

int main(int count, char **words) {
    struct load load = read_arguments(count, words);
    int file = open(words[1], O_RDWR), ends[2], status;
    if (file < 0) err(1, "%s", words[1]);
    set_file_size(&load, (uint64_t)lseek(file, 0, SEEK_END));
    connect_pair(ends);

    pid_t server = fork();
    if (server < 0) err(1, "fork");
    int end = ends[server == 0];
    close(ends[server != 0]);
    /* With half of the depth in a batch, each process has one to work on. */
    size_t batch = load.block_bytes < BULK_BYTES ? (load.depth + 1) / 2 : 1;
    struct flow data = open_flow(end, load.block_bytes, batch), tokens = open_flow(end, 1, batch);
    struct flow calls = load.writes ? data : tokens, replies = load.writes ? tokens : data;
    if (server == 0) {
        answer(load, file, calls, replies);
        return 0;
    }
    ask(load, calls, replies);
    close(end);
    return waitpid(server, &status, 0) != server || status != 0;
}
