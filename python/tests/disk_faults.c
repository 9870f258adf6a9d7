/* Preloaded into workers. The files that $DISK_FAULTS holds say what is wrong with the disk. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const char *flag(const char *name) {
    static __thread char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("DISK_FAULTS"), name);
    return path;
}

static void hang_in(const char *path) {
    while (strstr(path, "/saved") && access(flag("hangs"), F_OK) == 0) usleep(5000);
}

void *opendir(const char *path) {
    hang_in(path);
    return ((void *(*)(const char *))dlsym(RTLD_NEXT, "opendir"))(path);
}

int mkdir(const char *path, mode_t mode) {
    hang_in(path);
    if (strstr(path, "/loop-") && (access(flag("is full"), F_OK) == 0 || unlink(flag("is full once")) == 0))
        return errno = ENOSPC, -1;
    int made = ((int (*)(const char *, mode_t))dlsym(RTLD_NEXT, "mkdir"))(path, mode), cause = errno;
    if (strstr(path, "/loop-") && unlink(flag("freezes")) == 0) raise(SIGSTOP);
    return errno = cause, made;
}

int rename(const char *from, const char *to) {
    struct stat about;
    if (access(flag("cannot rename"), F_OK) == 0 && stat(from, &about) == 0 && S_ISDIR(about.st_mode))
        return errno = ENOSYS, -1;
    return ((int (*)(const char *, const char *))dlsym(RTLD_NEXT, "rename"))(from, to);
}
