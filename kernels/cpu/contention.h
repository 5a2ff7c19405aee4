// OpenMP's threads wait for each other by spinning. That is fastest on cores of their own. On shared cores, a thread
// spins through the time slice that the one it waits for needs, and an op of microseconds takes milliseconds.
#pragma once

namespace halfstep::kernels::cpu {

/// How many of the calling thread's `threads` have a core. While that is not all, waiting threads sleep, oneDNN's too.
int threads_with_a_core(int threads);

}  // namespace halfstep::kernels::cpu
