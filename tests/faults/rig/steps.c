// Preloaded into a server, it stops the process just before its Nth step. See steps.py.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static struct {
    atomic_int left;
    char step[508];
} *shared;
static char armed[4096];
static pid_t server;
static __thread int is_in_transaction;

__attribute__((constructor)) static void start(void) {
    const char *file = getenv("STEPS_FILE");
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, open(file, O_RDWR | O_CLOEXEC), 0);
    snprintf(armed, sizeof armed, "%s.armed", file);
    server = getpid();
    unsetenv("LD_PRELOAD");
}

static void step(const char *call, const char *object) {
    // The test calls the stop off by removing the same file, so only one of the two succeeds.
    if (getpid() == server && --shared->left == 0 && syscall(SYS_unlinkat, AT_FDCWD, armed, 0) == 0) {
        snprintf(shared->step, sizeof shared->step, "%s %s", call, object);
        raise(SIGSTOP);
    }
}

static const char *path_of(int descriptor) {
    static __thread char path[4096];
    char link[64];
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    ssize_t length = readlink(link, path, sizeof path - 1);
    path[length < 0 ? 0 : length] = 0;
    return path;
}

#define REAL(name) ((typeof(&name))dlsym(RTLD_NEXT, #name))

ssize_t pwrite64(int descriptor, const void *bytes, size_t length, off64_t offset) {
    if (!is_in_transaction && strstr(path_of(descriptor), ".db-wal")) {
        is_in_transaction = 1;
        step("commit", "");
    }
    return syscall(SYS_pwrite64, descriptor, bytes, length, offset);
}

int fsync(int descriptor) {
    is_in_transaction = 0;
    step("fsync", path_of(descriptor));
    return REAL(fsync)(descriptor);
}

int rename(const char *from, const char *to) {
    step("rename", to);
    return REAL(rename)(from, to);
}

int unlink(const char *path) {
    if (access(path, F_OK) == 0) step("unlink", path);
    return REAL(unlink)(path);
}

int rmdir(const char *path) {
    // With cgroup v1 a sandbox has a dozen, which go one after another. Of those, one is a step.
    int is_one_of_many = strstr(path, "/sys/fs/cgroup/") && !strstr(path, "/cgroup/hibernal-") && !strstr(path, "/memory/");
    if (!is_one_of_many && access(path, F_OK) == 0) step("rmdir", path);
    return REAL(rmdir)(path);
}

pid_t fork(void) {
    step("fork", "");
    return REAL(fork)();
}

int posix_spawnp(pid_t *child, const char *program, const posix_spawn_file_actions_t *actions,
                 const posix_spawnattr_t *attributes, char *const arguments[], char *const environment[]) {
    step("spawn", program);
    return REAL(posix_spawnp)(child, program, actions, attributes, arguments, environment);
}
