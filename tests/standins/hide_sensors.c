/* For LD_PRELOAD: hides the files of /proc that HIDDEN names, and with "netlink" also sock_diag, as gVisor does. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

static int is_hidden(const char *name) {
    const char *hidden = getenv("HIDDEN");
    return hidden && strlen(name) > 4 && strstr(hidden, name);
}

int open64(const char *path, int flags, ...) {
    va_list more;
    va_start(more, flags);
    int mode = va_arg(more, int);
    va_end(more);
    if (!strncmp(path, "/proc/", 6) && is_hidden(strrchr(path, '/') + 1)) return errno = ENOENT, -1;
    return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

int socket(int family, int type, int protocol) {
    if (family == AF_NETLINK && protocol == 4 && is_hidden("netlink")) return errno = EPROTONOSUPPORT, -1;
    return syscall(SYS_socket, family, type, protocol);
}
