cmake_minimum_required(VERSION 3.18)
project(run_model CXX)

# TORCH_DIR is the installed torch package, or an unpacked LibTorch. Its own CMake package is not used,
# because that of a CUDA wheel demands a CUDA toolkit even from a CPU program.
set(TORCH_DIR "" CACHE PATH "The folder that holds PyTorch's include and lib")
find_library(TORCH_CPU torch_cpu PATHS ${TORCH_DIR}/lib NO_DEFAULT_PATH REQUIRED)
find_library(C10 c10 PATHS ${TORCH_DIR}/lib NO_DEFAULT_PATH REQUIRED)

add_executable(run_model run_model.cpp)
target_compile_features(run_model PRIVATE cxx_std_20)
target_include_directories(run_model SYSTEM PRIVATE ${TORCH_DIR}/include)
target_link_libraries(run_model PRIVATE ${TORCH_CPU} ${C10} ${CMAKE_DL_LIBS})
