// Compiled once for each instruction set, with KERNEL_PATH as its name. It uses no standard library
// templates: the linker could pick this file's copy of one for a CPU that cannot run it.
#include "kernels.h"

#include "activations.h"
#include "attention.h"
#include "delta.h"
#include "lora.h"
#include "matmul.h"
#include "rowwise.h"

#define QUOTE(name) #name
#define NAME_OF(macro) QUOTE(macro)

namespace foredraft::paths {

extern const Kernels KERNEL_PATH{
    .name = NAME_OF(KERNEL_PATH),
    .byte_products = kByteProducts,
    .aligns_weights = kAlignsWeights,
    .tile_rows = tile_rows,
    .tile_queries = tile_queries,
    .pack = pack,
    .stack_rows = stack_rows,
    .matmul = matmul,
    .shrink = shrink,
    .expand = expand,
    .rms_norm = rms_norm,
    .gate = gate,
    .soft_cap = soft_cap,
    .rotate = rotate,
    .store_kv = store_kv,
    .attend = attend,
    .convolve_delta = convolve_delta,
    .recur_delta = recur_delta,
    .maximum = maximum,
    .sum_exp = sum_exp,
    .find_at_least = find_at_least,
};

}  // namespace foredraft::paths
