/* A file streamed over one loopback connection by OpenSSL, with the cipher that wirefs's two ends
 * agree on and no protocol. The certificate and its key lie beside the file, in FILE.pem. */
#include "load.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <openssl/ssl.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define SOCKET_BATCH_BYTES (128 * 1024)

static SSL *start_tls(int socket, const char *identity) {
    SSL_CTX *settings = SSL_CTX_new(TLS_method());
    SSL_CTX_set_ciphersuites(settings, "TLS_AES_256_GCM_SHA384");
    SSL_CTX_set_read_ahead(settings, 1);
    SSL_CTX_set_default_read_buffer_len(settings, SOCKET_BATCH_BYTES);
    if (identity) {
        SSL_CTX_use_certificate_file(settings, identity, SSL_FILETYPE_PEM);
        SSL_CTX_use_PrivateKey_file(settings, identity, SSL_FILETYPE_PEM);
    }
    SSL *tls = SSL_new(settings);
    /* Without the buffer, each record would take a system call of its own. */
    BIO *buffer = BIO_new(BIO_f_buffer());
    BIO_set_write_buffer_size(buffer, SOCKET_BATCH_BYTES);
    SSL_set_bio(tls, BIO_new_socket(socket, 0), BIO_push(buffer, BIO_new_socket(socket, 0)));
    if ((identity ? SSL_accept(tls) : SSL_connect(tls)) != 1) errx(1, "the handshake failed");
    return tls;
}

int main(int count, char **words) {
    struct load load = read_arguments(count, words);
    struct sockaddr_in loopback = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {0}};
    struct sockaddr *address = (struct sockaddr *)&loopback;
    socklen_t size = sizeof loopback;
    int file = open(words[1], O_RDONLY), door = socket(AF_INET, SOCK_STREAM, 0);
    int bytes = (int)load.block_bytes;
    char identity[4096], *block = pages(load.block_bytes);
    if (file < 0 || bind(door, address, size) || listen(door, 1) || getsockname(door, address, &size))
        err(1, "%s", words[1]);
    set_file_size(&load, (uint64_t)lseek(file, 0, SEEK_END));
    snprintf(identity, sizeof identity, "%s.pem", words[1]);

    pid_t server = fork();
    if (server < 0) err(1, "fork");
    if (server == 0) {
        SSL *tls = start_tls(accept(door, NULL, NULL), identity);
        while (pread(file, block, load.block_bytes, (off_t)next_offset(&load)) == bytes &&
               SSL_write(tls, block, bytes) == bytes) {}
        return 1;
    }
    int end = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(end, address, size)) err(1, "connect");
    SSL *tls = start_tls(end, NULL);
    double began = seconds_on(CLOCK_MONOTONIC), cpu = seconds_on(CLOCK_PROCESS_CPUTIME_ID);
    uint64_t blocks = 0;
    for (; seconds_on(CLOCK_MONOTONIC) - began < load.seconds; blocks++)
        for (int held = 0, more; held < bytes; held += more)
            if ((more = SSL_read(tls, block + held, bytes - held)) <= 0) errx(1, "the server ended");
    report(blocks, seconds_on(CLOCK_MONOTONIC) - began, seconds_on(CLOCK_PROCESS_CPUTIME_ID) - cpu);
    kill(server, SIGKILL);
    return waitpid(server, NULL, 0) != server;
}
