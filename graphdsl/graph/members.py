"""Members of enumerations under their bare names, such as `dml.FLOAT32`, as in PyDirectML.

A name that belongs to several enumerations, such as `NONE`, is left out.
"""

from graphdsl.graph import enums as _enums

UNKNOWN = _enums.TensorDataType.UNKNOWN
FLOAT16 = _enums.TensorDataType.FLOAT16
FLOAT32 = _enums.TensorDataType.FLOAT32
FLOAT64 = _enums.TensorDataType.FLOAT64
INT8 = _enums.TensorDataType.INT8
INT16 = _enums.TensorDataType.INT16
INT32 = _enums.TensorDataType.INT32
INT64 = _enums.TensorDataType.INT64
UINT8 = _enums.TensorDataType.UINT8
UINT16 = _enums.TensorDataType.UINT16
UINT32 = _enums.TensorDataType.UINT32
UINT64 = _enums.TensorDataType.UINT64
BOOL = _enums.TensorDataType.BOOL
BFLOAT16 = _enums.TensorDataType.BFLOAT16

OWNED_BY_DML = _enums.TensorFlags.OWNED_BY_DML

ALLOW_HALF_PRECISION_COMPUTATION = _enums.ExecutionFlags.ALLOW_HALF_PRECISION_COMPUTATION
DISABLE_META_COMMANDS = _enums.ExecutionFlags.DISABLE_META_COMMANDS
DESCRIPTORS_VOLATILE = _enums.ExecutionFlags.DESCRIPTORS_VOLATILE

CONVOLUTION = _enums.ConvolutionMode.CONVOLUTION
CROSS_CORRELATION = _enums.ConvolutionMode.CROSS_CORRELATION

CONSTANT = _enums.PaddingMode.CONSTANT
EDGE = _enums.PaddingMode.EDGE
REFLECTION = _enums.PaddingMode.REFLECTION
SYMMETRIC = _enums.PaddingMode.SYMMETRIC
WRAP = _enums.PaddingMode.WRAP

NEAREST_NEIGHBOR = _enums.InterpolationMode.NEAREST_NEIGHBOR
LINEAR = _enums.InterpolationMode.LINEAR
CUBIC = _enums.InterpolationMode.CUBIC

BIDIRECTIONAL = _enums.RecurrentNetworkDirection.BIDIRECTIONAL

DEPTH_COLUMN_ROW = _enums.DepthSpaceOrder.DEPTH_COLUMN_ROW
COLUMN_ROW_DEPTH = _enums.DepthSpaceOrder.COLUMN_ROW_DEPTH

INCREASING = _enums.AxisDirection.INCREASING
DECREASING = _enums.AxisDirection.DECREASING

ARGMAX = _enums.ReduceFunction.ARGMAX
ARGMIN = _enums.ReduceFunction.ARGMIN
AVERAGE = _enums.ReduceFunction.AVERAGE
L1 = _enums.ReduceFunction.L1
L2 = _enums.ReduceFunction.L2
LOG_SUM = _enums.ReduceFunction.LOG_SUM
LOG_SUM_EXP = _enums.ReduceFunction.LOG_SUM_EXP
MAX = _enums.ReduceFunction.MAX
MIN = _enums.ReduceFunction.MIN
MULTIPLY = _enums.ReduceFunction.MULTIPLY
SUM = _enums.ReduceFunction.SUM
SUM_SQUARE = _enums.ReduceFunction.SUM_SQUARE

TRANSPOSE = _enums.MatrixTransform.TRANSPOSE

INVALID = _enums.OperatorType.INVALID
ACTIVATION_CELU = _enums.OperatorType.ACTIVATION_CELU
ACTIVATION_ELU = _enums.OperatorType.ACTIVATION_ELU
ACTIVATION_GELU = _enums.OperatorType.ACTIVATION_GELU
ACTIVATION_HARD_SIGMOID = _enums.OperatorType.ACTIVATION_HARD_SIGMOID
ACTIVATION_HARD_SWISH = _enums.OperatorType.ACTIVATION_HARD_SWISH
ACTIVATION_IDENTITY = _enums.OperatorType.ACTIVATION_IDENTITY
ACTIVATION_LEAKY_RELU = _enums.OperatorType.ACTIVATION_LEAKY_RELU
ACTIVATION_LINEAR = _enums.OperatorType.ACTIVATION_LINEAR
ACTIVATION_PARAMETRIC_SOFTPLUS = _enums.OperatorType.ACTIVATION_PARAMETRIC_SOFTPLUS
ACTIVATION_RELU = _enums.OperatorType.ACTIVATION_RELU
ACTIVATION_SCALED_ELU = _enums.OperatorType.ACTIVATION_SCALED_ELU
ACTIVATION_SCALED_TANH = _enums.OperatorType.ACTIVATION_SCALED_TANH
ACTIVATION_SHRINK = _enums.OperatorType.ACTIVATION_SHRINK
ACTIVATION_SIGMOID = _enums.OperatorType.ACTIVATION_SIGMOID
ACTIVATION_SOFTPLUS = _enums.OperatorType.ACTIVATION_SOFTPLUS
ACTIVATION_SOFTSIGN = _enums.OperatorType.ACTIVATION_SOFTSIGN
ACTIVATION_SWISH = _enums.OperatorType.ACTIVATION_SWISH
ACTIVATION_TANH = _enums.OperatorType.ACTIVATION_TANH
ACTIVATION_THRESHOLDED_RELU = _enums.OperatorType.ACTIVATION_THRESHOLDED_RELU
ACTIVATION_HARDMAX = _enums.OperatorType.ACTIVATION_HARDMAX
ACTIVATION_LOG_SOFTMAX = _enums.OperatorType.ACTIVATION_LOG_SOFTMAX
ACTIVATION_PARAMETERIZED_RELU = _enums.OperatorType.ACTIVATION_PARAMETERIZED_RELU
ACTIVATION_SOFTMAX = _enums.OperatorType.ACTIVATION_SOFTMAX
