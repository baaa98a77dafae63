"""Changes a job's own Flight Recorder, as a stray write or a hostile job would. It is for gloo's, on x86-64."""

import ctypes
import random
import subprocess

ANCHOR = "_ZZN4c10d14FlightRecorderIN3c105EventEE3getEvE8instance"
# In words, as `FlightRecorder.hpp` has them.
BEGIN, END, LIMIT, NEXT, ID = 6, 7, 9, 10, 11
saved = []


def words(address):
    return ctypes.cast(address, ctypes.POINTER(ctypes.c_uint64))


def find_recorder():
    with open("/proc/self/maps") as maps:
        fields = next(line for line in maps if "libtorch_cpu.so" in line).split()
    symbols = subprocess.run(["nm", "--no-sort", fields[-1]], capture_output=True, text=True, check=True).stdout
    offset = next(line for line in symbols.splitlines() if line.endswith(" " + ANCHOR)).split()[0]
    return words(words(int(fields[0].split("-")[0], 16) + int(offset, 16))[0])


recorder = find_recorder()


def write(place, index, value):
    saved.append((place, index, place[index]))
    place[index] = value


def restore():
    while saved:
        place, index, value = saved.pop()
        place[index] = value


def endless_ring():
    write(recorder, LIMIT, 1 << 24)
    write(recorder, END, recorder[BEGIN] + (512 << 24))
    write(recorder, END + 1, recorder[END])
    write(recorder, ID, 1 << 60)


def ring_elsewhere():
    for index in (BEGIN, END, END + 1):
        write(recorder, index, recorder[index] + 4096)


def other_ids():
    write(recorder, ID, recorder[ID] + 1)


def noise_in_an_entry():
    entry_words = (recorder[END] - recorder[BEGIN]) // recorder[LIMIT] // 8
    seeded = random.Random(1)
    for index in range(1, entry_words):
        write(words(recorder[BEGIN]), 5 * entry_words + index, seeded.getrandbits(64))


def circular_map():
    """The root of the map of statuses becomes its own child."""
    address = ctypes.addressof(recorder.contents)
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        for index in range(ID + 1, 48):
            try:
                memory.seek(recorder[index + 1] + 8)
                parent = int.from_bytes(memory.read(8), "little")
            except (OSError, OverflowError, ValueError):
                continue
            if parent == address + 8 * index:
                return write(words(recorder[index + 1]), 2, recorder[index + 1])
    raise LookupError("the recorder has no map")
