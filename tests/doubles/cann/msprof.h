#pragma once

// Adds a device task, launched now by this thread, to the export if one is running.
void note_launch(const char* name, int device);
