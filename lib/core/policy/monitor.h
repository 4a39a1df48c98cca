/* The background thread. It finishes what a free had to put off, watches the headroom, and runs
 * idle release and a trace's samples. It is started only once there is such work. */
#ifndef UNIPOOL_CORE_MONITOR_H_
#define UNIPOOL_CORE_MONITOR_H_

#include <unipool/unipool.h>

unipool_status unipool_monitor_start(void);

#endif /* UNIPOOL_CORE_MONITOR_H_ */
