// y = x / sqrt(mean(x^2) + eps) w, with the mean of each row.
#include "../loops/row_norm.h"

TORCHNN_EXPORT_AS(rms_norm, RowNorm<false>::forward)
TORCHNN_EXPORT_AS(rms_norm_backward, RowNorm<false>::backward)
