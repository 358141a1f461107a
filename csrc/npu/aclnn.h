// The C interface of CANN that we call. CANN's own aclnn headers are not needed to build: nothing links to these
// functions, and the declarations serve only to type the symbols found at run time.
#pragma once

#include <acl/acl.h>

#include <cstdint>

struct aclTensor;
struct aclIntArray;
struct aclOpExecutor;

namespace mindiesd::npu::cann {

using Status = int32_t;

aclTensor* aclCreateTensor(const int64_t* viewDims, uint64_t viewDimsNum, aclDataType dataType, const int64_t* stride,
                           int64_t offset, aclFormat format, const int64_t* storageDims, uint64_t storageDimsNum,
                           void* tensorData);
aclIntArray* aclCreateIntArray(const int64_t* value, uint64_t size);
int aclDestroyTensor(const aclTensor* tensor);
int aclDestroyIntArray(const aclIntArray* array);
Status aclDestroyAclOpExecutor(aclOpExecutor* executor);
int InitHugeMemThreadLocal(void*, bool);
void UnInitHugeMemThreadLocal(void*, bool);
void ReleaseHugeMem(void*, bool);

// Of the runtime library. Older releases lack them.
aclError aclrtUseStreamResInCurrentThread(aclrtStream stream);
aclError aclmdlRICaptureGetInfo(aclrtStream stream, int* status, void** model);  // status 0: not capturing

// The second phase of every operator.
using Launch = Status(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor, aclrtStream stream);

// The first phase of each operator in symbols.h.
Status aclnnRainFusionAttentionGetWorkspaceSize(
    const aclTensor* query, const aclTensor* key, const aclTensor* value, const aclTensor* selectIdx,
    const aclTensor* selectNumIdx, const aclIntArray* blockShape, const aclTensor* attenMaskOptional,
    const aclIntArray* actualSeqLengthsOptional, const aclIntArray* actualSeqLengthsKvOptional,
    const aclTensor* blockTableOptional, char* qInputLayout, char* kvInputLayout, int64_t numKeyValueHeads,
    int64_t maskType, double scaleValue, int64_t innerPrecise, int64_t blockSize, const aclTensor* attentionOut,
    const aclTensor* softmaxLseOptional, uint64_t* workspaceSize, aclOpExecutor** executor);

Status aclnnBlockSparseAttentionGetWorkspaceSize(
    const aclTensor* query, const aclTensor* key, const aclTensor* value, const aclTensor* blockSparseMaskOptional,
    const aclTensor* attenMaskOptional, const aclIntArray* blockShapeOptional,
    const aclIntArray* actualSeqLengthsOptional, const aclIntArray* actualSeqLengthsKvOptional,
    const aclTensor* blockTableOptional, char* qInputLayout, char* kvInputLayout, int64_t numKeyValueHeads,
    int64_t maskType, double scaleValue, int64_t innerPrecise, int64_t blockSize, int64_t preTokens, int64_t nextTokens,
    int64_t softmaxLseFlag, aclTensor* attentionOut, aclTensor* softmaxLseOptional, uint64_t* workspaceSize,
    aclOpExecutor** executor);

Status aclnnBlockSparseAttentionV2GetWorkspaceSize(
    const aclTensor* query, const aclTensor* key, const aclTensor* value, const aclTensor* blockSparseMaskOptional,
    const aclTensor* attenMaskOptional, const aclIntArray* blockShapeOptional,
    const aclIntArray* actualSeqLengthsOptional, const aclIntArray* actualSeqLengthsKvOptional,
    const aclTensor* blockTableOptional, const aclTensor* qDequantScaleOptional, const aclTensor* kDequantScaleOptional,
    const aclTensor* vDequantScaleOptional, char* qInputLayout, char* kvInputLayout, int64_t numKeyValueHeads,
    int64_t maskType, double scaleValue, int64_t innerPrecise, int64_t blockSize, int64_t preTokens, int64_t nextTokens,
    int64_t softmaxLseFlag, aclTensor* attentionOut, aclTensor* softmaxLseOptional, uint64_t* workspaceSize,
    aclOpExecutor** executor);

Status aclnnDynamicBlockQuantGetWorkspaceSize(const aclTensor* x, double minScale, char* roundMode, int64_t dstType,
                                              int64_t rowBlockSize, int64_t colBlockSize, const aclTensor* yOut,
                                              const aclTensor* scaleOut, uint64_t* workspaceSize,
                                              aclOpExecutor** executor);

Status aclnnBlockSparseAttentionGradGetWorkspaceSize(
    const aclTensor* dout, const aclTensor* query, const aclTensor* key, const aclTensor* value,
    const aclTensor* attentionOut, const aclTensor* softmaxLse, const aclTensor* blockSparseMaskOptional,
    const aclTensor* attenMaskOptional, const aclIntArray* blockShapeOptional,
    const aclIntArray* actualSeqLengthsOptional, const aclIntArray* actualSeqLengthsKvOptional, char* qInputLayout,
    char* kvInputLayout, int64_t numKeyValueHeads, int64_t maskType, double scaleValue, int64_t preTokens,
    int64_t nextTokens, aclTensor* dq, aclTensor* dk, aclTensor* dv, uint64_t* workspaceSize, aclOpExecutor** executor);

Status aclnnRotaryPositionEmbeddingGetWorkspaceSize(const aclTensor* x, const aclTensor* cos, const aclTensor* sin,
                                                    int64_t mode, aclTensor* out, uint64_t* workspaceSize,
                                                    aclOpExecutor** executor);

Status aclnnDynamicQuantV2GetWorkspaceSize(const aclTensor* x, const aclTensor* smoothScalesOptional,
                                           const aclTensor* groupIndexOptional, int64_t dstType, const aclTensor* yOut,
                                           const aclTensor* scaleOut, const aclTensor* offsetOut,
                                           uint64_t* workspaceSize, aclOpExecutor** executor);

Status aclnnDynamicMxQuantGetWorkspaceSize(const aclTensor* x, int64_t axis, char* roundModeOptional, int64_t dstType,
                                           int64_t blocksize, int64_t scaleAlg, const aclTensor* yOut,
                                           const aclTensor* mxscaleOut, uint64_t* workspaceSize,
                                           aclOpExecutor** executor);

Status aclnnQuantMatmulV5GetWorkspaceSize(const aclTensor* x1, const aclTensor* x2, const aclTensor* x1Scale,
                                          const aclTensor* x2Scale, const aclTensor* yScale, const aclTensor* x1Offset,
                                          const aclTensor* x2Offset, const aclTensor* yOffset, const aclTensor* bias,
                                          bool transposeX1, bool transposeX2, int64_t groupSize, aclTensor* out,
                                          uint64_t* workspaceSize, aclOpExecutor** executor);

Status aclnnAdaLayerNormGetWorkspaceSize(const aclTensor* x, const aclTensor* scale, const aclTensor* shift,
                                         const aclTensor* weightOptional, const aclTensor* biasOptional, double epsilon,
                                         aclTensor* out, uint64_t* workspaceSize, aclOpExecutor** executor);

Status aclnnAdaLayerNormV2GetWorkspaceSize(const aclTensor* x, const aclTensor* scale, const aclTensor* shift,
                                           const aclTensor* weightOptional, const aclTensor* biasOptional,
                                           double epsilon, aclTensor* out, aclTensor* meanOutOptional,
                                           aclTensor* rstdOutOptional, uint64_t* workspaceSize,
                                           aclOpExecutor** executor);

Status aclnnLayerNormWithImplModeGetWorkspaceSize(const aclTensor* input, const aclIntArray* normalizedShape,
                                                  const aclTensor* weightOptional, const aclTensor* biasOptional,
                                                  double eps, aclTensor* out, aclTensor* meanOutOptional,
                                                  aclTensor* rstdOutOptional, int32_t implMode, uint64_t* workspaceSize,
                                                  aclOpExecutor** executor);

Status aclnnRmsNormGetWorkspaceSize(const aclTensor* x, const aclTensor* gamma, double epsilon, const aclTensor* yOut,
                                    const aclTensor* rstdOut, uint64_t* workspaceSize, aclOpExecutor** executor);

Status aclnnFastGeluGetWorkspaceSize(const aclTensor* self, aclTensor* out, uint64_t* workspaceSize,
                                     aclOpExecutor** executor);

Status aclnnNormRopeConcatGetWorkspaceSize(
    const aclTensor* query, const aclTensor* key, const aclTensor* value, const aclTensor* encoderQuery,
    const aclTensor* encoderKey, const aclTensor* encoderValue, const aclTensor* normQueryWeight,
    const aclTensor* normQueryBias, const aclTensor* normKeyWeight, const aclTensor* normKeyBias,
    const aclTensor* normAddedQueryWeight, const aclTensor* normAddedQueryBias, const aclTensor* normAddedKeyWeight,
    const aclTensor* normAddedKeyBias, const aclTensor* ropeSin, const aclTensor* ropeCos, int64_t normType,
    int64_t normAddedType, int64_t ropeType, int64_t concatOrder, double eps, bool isTraining,
    const aclTensor* queryOutput, const aclTensor* keyOutput, const aclTensor* valueOutput,
    const aclTensor* normQueryMean, const aclTensor* normQueryRstd, const aclTensor* normKeyMean,
    const aclTensor* normKeyRstd, const aclTensor* normAddedQueryMean, const aclTensor* normAddedQueryRstd,
    const aclTensor* normAddedKeyMean, const aclTensor* normAddedKeyRstd, uint64_t* workspaceSize,
    aclOpExecutor** executor);

}  // namespace mindiesd::npu::cann
