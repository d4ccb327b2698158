// Preloaded into a run. It counts the changes to one folder, and at a chosen one kills the process
// or fills the disk. Several writes in a row to one file count as one change.

#include <dlfcn.h>
#include <signal.h>
#include <sys/statvfs.h>
#include <time.h>
#include <unistd.h>

#include <cerrno>
#include <string>

#define REAL(name) reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))

namespace {

bool is_armed = false, fills = false;
long changes_left = 0, delay_ns = 0;
std::string folder, last_written;

std::string path_of(int descriptor) {
    if (!is_armed) return "";
    char path[4096];
    const std::string link = "/proc/self/fd/" + std::to_string(descriptor);
    const ssize_t length = readlink(link.c_str(), path, sizeof path);
    return std::string(path, length < 0 ? 0 : length);
}

bool is_watched(const std::string& path) { return is_armed && path.rfind(folder, 0) == 0; }

void kill_after_the_delay() {
    if (delay_ns == 0) kill(getpid(), SIGKILL);
    sigevent event{};
    event.sigev_notify = SIGEV_SIGNAL;
    event.sigev_signo = SIGKILL;
    const itimerspec once{{0, 0}, {delay_ns / 1000000000, delay_ns % 1000000000}};
    timer_t timer;
    timer_create(CLOCK_MONOTONIC, &event, &timer);
    timer_settime(timer, 0, &once, nullptr);
}

// Called before each change. Says whether the disk is full.
bool count(const std::string& path, bool is_write = false) {
    if (!is_watched(path)) return false;
    const bool is_new = !is_write || path != last_written;
    last_written = is_write ? path : "";
    if (is_new && --changes_left == 0 && !fills) kill_after_the_delay();
    return fills && changes_left <= 0;
}

int no_space() {
    errno = ENOSPC;
    return -1;
}

}  // namespace

extern "C" {

void arm(const char* path, long change, bool fills_disk, long delay) {
    folder = path, changes_left = change, fills = fills_disk, delay_ns = delay, is_armed = true;
}

ssize_t write(int descriptor, const void* bytes, size_t length) {
    if (!count(path_of(descriptor), true)) return REAL(write)(descriptor, bytes, length);
    // As on a real disk, the write that fills it gets part of the way.
    const bool is_first = changes_left-- == 0;
    return is_first && length > 1 ? REAL(write)(descriptor, bytes, length / 2) : no_space();
}

int fsync(int descriptor) {
    return count(path_of(descriptor)) ? no_space() : REAL(fsync)(descriptor);
}

int mkdir(const char* path, mode_t mode) noexcept {
    const bool is_full = access(path, F_OK) != 0 && count(path);
    return is_full ? no_space() : REAL(mkdir)(path, mode);
}

int rename(const char* from, const char* to) noexcept {
    return count(to) ? no_space() : REAL(rename)(from, to);
}

int unlinkat(int directory, const char* name, int flags) noexcept {
    if (!fills) count(path_of(directory));
    return REAL(unlinkat)(directory, name, flags);
}

int statvfs(const char* path, struct statvfs* disk) noexcept {
    const int status = REAL(statvfs)(path, disk);
    if (is_watched(path) && fills && changes_left <= 0) disk->f_bavail = 0;
    return status;
}
}
