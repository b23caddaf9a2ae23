// A TensorFlow op that hangs in the simulated driver, on a worker thread that Python does not know.
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"

extern "C" void simulate_wait_for_hung_kernel(int device);

class SimulatedConvOp : public tensorflow::OpKernel {
   public:
    using OpKernel::OpKernel;
    void Compute(tensorflow::OpKernelContext *context) override {
        if (*context->input(0).tensor_data().data()) simulate_wait_for_hung_kernel(1);
    }
};

REGISTER_OP("HangingKernel").Input("hang: bool").SetIsStateful();
REGISTER_KERNEL_BUILDER(Name("HangingKernel").Device(tensorflow::DEVICE_CPU), SimulatedConvOp);
