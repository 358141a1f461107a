#include "npu/symbols.h"

#include <dlfcn.h>
#include <glob.h>

#include <cstdlib>
#include <fstream>
#include <sstream>
#include <vector>

namespace mindiesd::npu {
namespace {

struct OpenLibrary {
  std::string name;
  void* handle;
};

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) {
    const size_t first = part.find_first_not_of(" \t\r");
    if (first != std::string::npos) parts.push_back(part.substr(first, part.find_last_not_of(" \t\r") - first + 1));
  }
  return parts;
}

std::vector<std::string> custom_packages() {
  auto folders = split(environment("ASCEND_CUSTOM_OPP_PATH"), ':');
  const std::string opp = environment("ASCEND_OPP_PATH"), key = "load_priority=";
  if (opp.empty()) return folders;
  std::ifstream config(opp + "/vendors/config.ini");
  for (std::string line; std::getline(config, line);) {
    if (!line.starts_with(key)) continue;
    for (const auto& vendor : split(line.substr(key.size()), ',')) folders.push_back(opp + "/vendors/" + vendor);
  }
  return folders;
}

std::vector<std::string> split_libraries() {
  const std::string home = environment("ASCEND_HOME_PATH");
  if (home.empty()) return {};
  glob_t matches{};
  glob((home + "/lib64/libopapi_*.so").c_str(), 0, nullptr, &matches);
  std::vector<std::string> paths(matches.gl_pathv, matches.gl_pathv + matches.gl_pathc);
  globfree(&matches);
  return paths;
}

std::vector<OpenLibrary> open_libraries() {
  std::vector<std::string> names;
  for (const auto& folder : custom_packages()) names.push_back(folder + "/op_api/lib/libcust_opapi.so");
  for (const auto& path : split_libraries()) names.push_back(path);
  names.push_back("libopapi.so");
  for (const std::string part : {"ops_infer", "ops_train", "math", "sparse", "fft", "rand"}) {
    names.push_back("libaclnn_" + part + ".so");
  }
  std::vector<OpenLibrary> libraries;
  for (const auto& name : names) {
    if (void* handle = dlopen(name.c_str(), RTLD_LAZY)) libraries.push_back({name, handle});
  }
  return libraries;
}

const std::vector<OpenLibrary>& libraries() {
  static const auto opened = open_libraries();
  return opened;
}

}  // namespace

void* find_symbol(const std::string& name) {
  for (const OpenLibrary& library : libraries()) {
    if (void* address = dlsym(library.handle, name.c_str())) return address;
  }
  return nullptr;
}

std::string library_of(const std::string& name) {
  Dl_info info{};
  void* address = find_symbol(name);
  return address && dladdr(address, &info) ? info.dli_fname : "";
}

std::string searched_libraries() {
  std::string names;
  for (const OpenLibrary& library : libraries()) names += (names.empty() ? "" : ", ") + library.name;
  return names.empty() ? "no CANN operator library could be opened" : "searched " + names;
}

}  // namespace mindiesd::npu
