// A run of Dense layers with their activations, y = f(x W^T + b), in one call each way.
// With g the gradient before a layer's activation:  dW = g^T x,  db = sum of g's rows,  dx = g W.

// Memory for a matrix that no caller sees. Layers take turns with two of these.
class Temporary {
 public:
  // In the dtype of `model`, so that results are the same whether or not the matrix is kept.
  Matrix like(const Matrix& model, Index cols) {
    const Index bytes = model.rows * cols * itemsize(model.dtype);
    data_.reset(new char[bytes]);
    return {data_.get(), data_.get() + bytes, model.rows, cols, cols, 1, model.dtype};
  }

 private:
  std::unique_ptr<char[]> data_;
};

inline void dense_forward(const Network& job) {
  Temporary hidden[2];
  Matrix x = job.input;
  for (std::size_t i = 0; i < job.layers.size(); ++i) {
    const Layer& layer = job.layers[i];
    const Matrix y = layer.output ? layer.output : hidden[i % 2].like(x, layer.weight.rows);
    multiply({y, x, layer.weight.transposed(), layer.bias.repeated(x.rows), layer.activation});
    x = y;
  }
}

inline void dense_backward(const Network& job) {
  // No gradient need be carried below the first layer that wants one.
  std::size_t first = 0;
  while (!job.grad_input && first < job.layers.size() && !job.layers[first].grad_weight &&
         !job.layers[first].grad_bias) {
    ++first;
  }

  Temporary hidden[2];
  Matrix g = job.grad;
  for (std::size_t i = job.layers.size(); i-- > first;) {
    const Layer& layer = job.layers[i];
    const Matrix& x = i > 0 ? job.layers[i - 1].output : job.input;
    Product weight_job{layer.grad_weight, g.transposed(), x};
    // The bias's gradient comes with the weight's, unless that is better computed transposed.
    if (layer.grad_weight && !is_thin(weight_job)) weight_job.left_row_sums = layer.grad_bias;
    if (layer.grad_weight) multiply(weight_job);
    if (layer.grad_bias && !weight_job.left_row_sums) {
      Real one = 1;
      multiply({layer.grad_bias, matrix_of(&one, 1, 1).repeated(g.rows).transposed(), g});
    }
    if (i == first && !job.grad_input) break;

    const Activation below = i > 0 ? job.layers[i - 1].activation : job.input_activation;
    const Matrix dx = i > 0 ? hidden[i % 2].like(g, layer.weight.cols) : job.grad_input;
    multiply({dx, g, layer.weight, {}, below, below == Activation::none ? Matrix{} : x});
    g = dx;
  }
}
