// y = (x - mean) / sqrt(variance + eps) w + b, with the mean and variance of each row.
#include "../loops/row_norm.h"

TORCHNN_EXPORT_AS(layer_norm, RowNorm<true>::forward)
TORCHNN_EXPORT_AS(layer_norm_backward, RowNorm<true>::backward)
