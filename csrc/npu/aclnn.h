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

// The second phase of every operator.
using Launch = Status(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor, aclrtStream stream);

// Each operator declares its first phase, and the CANN release that is known to have it.
constexpr const char* aclnnRainFusionAttentionSince = "8.5.1";
Status aclnnRainFusionAttentionGetWorkspaceSize(
    const aclTensor* query, const aclTensor* key, const aclTensor* value, const aclTensor* selectIdx,
    const aclTensor* selectNumIdx, const aclIntArray* blockShape, const aclTensor* attenMaskOptional,
    const aclIntArray* actualSeqLengthsOptional, const aclIntArray* actualSeqLengthsKvOptional,
    const aclTensor* blockTableOptional, char* qInputLayout, char* kvInputLayout, int64_t numKeyValueHeads,
    int64_t maskType, double scaleValue, int64_t innerPrecise, int64_t blockSize, const aclTensor* attentionOut,
    const aclTensor* softmaxLseOptional, uint64_t* workspaceSize, aclOpExecutor** executor);

constexpr const char* aclnnBlockSparseAttentionSince = "9.0.0";
Status aclnnBlockSparseAttentionGetWorkspaceSize(
    const aclTensor* query, const aclTensor* key, const aclTensor* value, const aclTensor* blockSparseMaskOptional,
    const aclTensor* attenMaskOptional, const aclIntArray* blockShapeOptional,
    const aclIntArray* actualSeqLengthsOptional, const aclIntArray* actualSeqLengthsKvOptional,
    const aclTensor* blockTableOptional, char* qInputLayout, char* kvInputLayout, int64_t numKeyValueHeads,
    int64_t maskType, double scaleValue, int64_t innerPrecise, int64_t blockSize, int64_t preTokens, int64_t nextTokens,
    int64_t softmaxLseFlag, aclTensor* attentionOut, aclTensor* softmaxLseOptional, uint64_t* workspaceSize,
    aclOpExecutor** executor);

}  // namespace mindiesd::npu::cann
