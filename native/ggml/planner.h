// Turns a graph into a program. Any node that we do not cover is left to ggml.
#pragma once

#include <map>
#include <span>

#include "adapters.h"
#include "program.h"
#include "weights.h"

namespace warmlane {

// Moves products of the same inputs, such as Q, K and V, next to each other. They then share one
// quantization and one stage. This must come before ggml gives the tensors their memory.
void gather_products(ggml::Graph& graph);

class Planner {
 public:
  // `input_memory` is where the program keeps quantized activations.
  Planner(Program& program, std::vector<char>& input_memory)
      : program(program), input_memory(input_memory) {}

  void add(std::span<Tensor*> nodes);

 private:
  // In products.cpp
  size_t add_products(std::span<Tensor*> nodes);  // Returns how many nodes it took.
  void add_lookup(Tensor* node);

  // In attention.cpp. A function that returns bool, here and below, says if it covered the node.
  bool add_attention(Tensor* node);
  Array bits_of(const Tensor* mask);

  // In adapters.cpp
  void add_adapters(std::span<Tensor*> nodes);

  // In rows.cpp
  bool add_row_operation(Tensor* node);
  bool add_rope(Tensor* node);
  bool add_store(Tensor* node);
  const float* turns_of(const Tensor* rope);

  Program& program;
  std::vector<char>& input_memory;
  const Kernels* const kernels = selection.kernels;

  // What all layers have in common is computed once.
  std::map<const Tensor*, Array> mask_bits;
  std::vector<const Tensor*> turn_tables;
};

}  // namespace warmlane
