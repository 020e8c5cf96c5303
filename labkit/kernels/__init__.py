"""C++ functions that take tensors: what `%%cpp` builds.

building   compiles the source, and reports an error at the learner's line
kernel     the callable, which checks its arguments
trial      tries a call in another process first, and says how it failed
child      is that process
prelude.h  is included before the source: vectors for x86 and ARM, and what labkit needs to call a function
"""

from labkit.kernels.building import build
from labkit.kernels.kernel import Kernel
from labkit.kernels.trial import KernelError

__all__ = ["Kernel", "KernelError", "build"]
