// What the parts of the CANN double share.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <string>

#define API extern "C" __attribute__((noipa))

inline std::string in_job_folder(const std::string& name) { return getenv("WORKLOAD_DIR") + ("/" + name); }

inline FILE* answer_key() {
    static FILE* file = fopen(in_job_folder("cann.jsonl").c_str(), "a");
    return file;
}

template <class... Arguments>
void log(const char* format, Arguments... arguments) {
    fprintf(answer_key(), format, arguments...);
    fflush(answer_key());
}
