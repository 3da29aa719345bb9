// One instruction set's kernels. compile.py compiles this once for each set, named in SET.

#if defined(PRIMITIVES)  // The tests supply primitives in plain C++.
#include PRIMITIVES
#elif defined(__x86_64__)
#include "x86.h"
#else
#include "arm.h"
#endif

#include "../kernels/attention.h"
#include "../kernels/low_rank.h"
#include "../kernels/product.h"
#include "../kernels/rows.h"

namespace warmlane {

extern constexpr Kernels SET = {
    .product = product_for,
    .tile_queries = WIDE_QUERIES,
    .read_mask = read_mask,
    .attend = attend,
    .add_low_rank = add_low_rank<>,
    .add = add,
    .scale = scale,
    .swiglu = swiglu,
    .normalize = normalize,
    .to_halves = to_halves,
    .rotate = rotate,
};

}  // namespace warmlane
