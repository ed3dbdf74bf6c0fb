// Shows a recorder this thread's operators, through PyTorch's `RecordFunction` callbacks.
//
// Unlike a dispatch mode, a callback changes nothing about how an operator is dispatched.
#pragma once

#include "recorder.h"

namespace checkpointing {

// A thread has at most one recorder at a time.
void start_observing(c10::intrusive_ptr<Recorder> recorder);
void stop_observing(const Recorder& recorder);

// Returns null unless that recorder is observing this thread at present.
const SaveSite* save_site(const Recorder& recorder);

// Whether this thread has a callback of any kind, which tests use to find one that was left behind.
bool has_callbacks();

}  // namespace checkpointing
