/* The background thread. It releases memory that has lain idle, and takes a trace's samples. */
#ifndef UNIPOOL_CORE_POLICY_MONITOR_H_
#define UNIPOOL_CORE_POLICY_MONITOR_H_

#include <unipool/unipool.h>

unipool_status unipool_monitor_start(void);

#endif /* UNIPOOL_CORE_POLICY_MONITOR_H_ */
