// The emulator's settings, its log, and the files by which tests cause failures.

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fcntl.h>
#include <unistd.h>

#include "emulator.h"

namespace emulator {

static const char *variable(const char *name) {
    return getenv((std::string("CUDA_EMULATOR_") + name).c_str());
}

long setting(const char *name, long usual) {
    const char *value = variable(name);
    return value ? atol(value) : usual;
}

bool executes() {
    static const bool is_on = !variable("MODE") || strcmp(variable("MODE"), "execute") == 0;
    return is_on;
}

std::string trigger(const char *name) {
    static const char *folder = variable("TRIGGERS");
    if (!folder) return "";
    std::string path = std::string(folder) + "/" + name;
    return access(path.c_str(), F_OK) == 0 ? path : "";
}

void note(const char *event, std::string_view subject, size_t number) {
    static const int file = variable("LOG") ? open(variable("LOG"), O_WRONLY | O_APPEND | O_CREAT, 0644) : -1;
    if (file < 0) return;
    // A line is one write and is not buffered, since tests read the log while several threads add to it.
    char line[1024];
    int subject_length = std::min(subject.size(), sizeof line / 2);
    int length = snprintf(line, sizeof line, "%s %.*s %zu\n", event, subject_length, subject.data(), number);
    if (write(file, line, length) != length) perror("CUDA emulator: the log lacks a line");
}

void complain(const char *call, const std::string &reason) {
    fprintf(stderr, "CUDA emulator: %s is refused: %s\n", call, reason.c_str());
    note("refused", call);
}

} // namespace emulator
