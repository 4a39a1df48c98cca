/* See host_defines.h. The real one only checks the compiler that nvcc uses. */
#pragma once
