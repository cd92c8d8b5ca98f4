#include "recurrence.cuh"

void run(TensorView q, TensorView k, TensorView v, Optional<TensorView> state, TensorView A_log, TensorView a,
         TensorView dt_bias, TensorView b, double scale, TensorView output, TensorView new_state) {
  if (new_state.size(0) == 0) return;
  recurrence<<<dim3(new_state.size(0), HV, D / ROWS), dim3(WARP, ROWS), 0, stream_of(q)>>>(
      data<bf16>(q), data<bf16>(k), data<bf16>(v), state.has_value() ? data<float>(state.value()) : nullptr,
      data<float>(A_log), data<bf16>(a), data<float>(dt_bias), data<bf16>(b), nullptr,
      scale ? scale : 1 / std::sqrt(double(D)), data<bf16>(output), data<float>(new_state));
  check(cudaGetLastError());
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, run);
