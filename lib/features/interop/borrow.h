/* Zero-copy interop: a block lent to another framework is reused only after that framework's work.
 * See docs/reference/interop.md. Nothing here fails or waits: in any doubt the block becomes a
 * deferred free. */
#ifndef UNIPOOL_FEATURES_INTEROP_BORROW_H_
#define UNIPOOL_FEATURES_INTEROP_BORROW_H_

#include "lib/core/adapter.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Each lends the live block that `address` lies in, if there is one. */

/* To whoever works on the legacy stream, on a blocking stream, on a stream that anyone but `lender`
 * has made known, now or later, or on `named`, which may be UNIPOOL_NO_STREAM. The lender may have
 * borrowed the block itself. A negative one stands for the block's owner. */
UNIPOOL_API void unipool_adapter_lend(const void *address, unipool_stream named,
                                      unipool_owner lender);

/* To an owner that works only on the streams that it allocates on. */
UNIPOOL_API void unipool_adapter_lend_to(const void *address, unipool_owner borrower);

/* To a borrower that may work on any stream. */
UNIPOOL_API void unipool_adapter_lend_blindly(const void *address);

/* The owner has this stream, and says when it is about to destroy it. `apart` is set if it may have
 * work that the legacy stream does not wait for. Neither calls the driver. */
UNIPOOL_API void unipool_adapter_stream_made(unipool_stream stream, unipool_owner owner,
                                             bool apart);
UNIPOOL_API void unipool_adapter_stream_ends(unipool_stream stream);

/* Between these two the owner may work on a stream that is not its own. */
UNIPOOL_API void unipool_adapter_stream_wrapped(unipool_stream stream, unipool_owner owner);
UNIPOOL_API void unipool_adapter_stream_unwrapped(unipool_stream stream);

/* Whether every stream that the owner has allocated on, or will, lives until further notice. */
UNIPOOL_API void unipool_adapter_streams_last(unipool_owner owner, bool last);

#ifdef __cplusplus
}
#endif

#endif /* UNIPOOL_FEATURES_INTEROP_BORROW_H_ */
