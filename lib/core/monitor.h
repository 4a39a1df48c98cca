/* The background thread behind idle release and a trace's samples. It runs only if one is on. */
#ifndef UNIPOOL_CORE_MONITOR_H_
#define UNIPOOL_CORE_MONITOR_H_

#include <unipool/unipool.h>

unipool_status unipool_monitor_start(void);

#endif /* UNIPOOL_CORE_MONITOR_H_ */
