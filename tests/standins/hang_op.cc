// A TensorFlow op that hangs in the stand-in driver, on a worker thread that Python does not know.
#include "tensorflow/c/kernels.h"
#include "tensorflow/c/ops.h"
#include "tensorflow/c/tf_status.h"
#include "tensorflow/c/tf_tensor.h"

extern "C" void standin_hang_in_kernel(int device);

static void Convolve(void *, TF_OpKernelContext *context) {
    TF_Status *status = TF_NewStatus();
    TF_Tensor *hang;
    TF_GetInput(context, 0, &hang, status);
    if (*static_cast<bool *>(TF_TensorData(hang))) standin_hang_in_kernel(1);
    TF_DeleteTensor(hang);
    TF_DeleteStatus(status);
}

__attribute__((constructor)) static void Register() {
    TF_Status *status = TF_NewStatus();
    TF_OpDefinitionBuilder *op = TF_NewOpDefinitionBuilder("StandinKernel");
    TF_OpDefinitionBuilderAddInput(op, "hang: bool");
    TF_OpDefinitionBuilderSetIsStateful(op, true);
    TF_RegisterOpDefinition(op, status);
    TF_RegisterKernelBuilder("StandinKernel", TF_NewKernelBuilder("StandinKernel", "CPU", nullptr, Convolve, nullptr), status);
    TF_DeleteStatus(status);
}
