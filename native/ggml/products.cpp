// Plans the nodes that read weights in panels. A job is one panel and one batch of tokens.

#include <algorithm>
#include <cassert>
#include <numeric>
#include <utility>

#include "planner.h"

namespace warmlane {
namespace {

constexpr int SIBLING_DISTANCE = 32;  // How many nodes to search for products of the same input.
constexpr int BATCH_MULTIPLE = 12;    // A multiple of every instruction set's tile sizes.
constexpr int NO_EXPERT = -1;

bool is_product(const Tensor* node) {
  return (node->op == Op::MUL_MAT || node->op == Op::MUL_MAT_ID) && is_in_panels(node->src[0]);
}

bool are_siblings(const Tensor* a, const Tensor* b) {
  return is_product(b) && a->src[1] == b->src[1] && a->src[2] == b->src[2];
}

// Which rows of the output each expert computes. Dense weights count as one expert for all rows.
// A row's `place` is the index of its input. Inputs are sorted by expert, so that those of a batch
// are adjacent.
struct Routes {
  struct Batch {
    int expert, first_place, count;
  };

  std::vector<int> row_at, place_of;
  std::vector<Batch> batches;

  explicit Routes(int rows) : row_at(rows), place_of(rows) {}

  void take_all() {
    std::iota(row_at.begin(), row_at.end(), 0);
    place_of = row_at;
    add_batches(0, 0, row_at.size());
  }

  // `ids` has the experts of each token.
  void follow(const Tensor* ids, int experts) {
    const int per_token = ids->ne[0], count = row_at.size();
    const auto bucket = [&](int row) {
      const int expert = array_of(ids).row<int32_t>(row / per_token)[row % per_token];
      assert(NO_EXPERT <= expert && expert < experts);
      return expert - NO_EXPERT;
    };
    std::vector<int> places(experts + 1);
    for (int row = 0; row < count; row++) places[bucket(row)]++;
    batches.clear();
    for (int b = 0, first = 0; b <= experts; b++) {
      add_batches(b + NO_EXPERT, first, places[b]);
      first += std::exchange(places[b], first);
    }
    for (int row = 0; row < count; row++) row_at[place_of[row] = places[bucket(row)]++] = row;
  }

 private:
  void add_batches(int expert, int first, int count) {
    if (!count) return;
    const int even = divide_up(count, divide_up(count, BATCH_TOKENS));
    const int size = divide_up(even, BATCH_MULTIPLE) * BATCH_MULTIPLE;
    for (int done = 0; done < count; done += size) {
      batches.push_back({expert, first + done, std::min(size, count - done)});
    }
  }
};

// The quantized form of a product's source, in a buffer that all products reuse.
struct Inputs {
  const Product& product;
  std::vector<char>& memory;
  size_t offset;
  int64_t columns, places;

  size_t stride() const { return places * product.input_bytes; }
  size_t end() const { return offset + divide_up(columns, CHUNK_COLUMNS) * stride(); }
  char* at(int place) const { return &memory[offset + place * product.input_bytes]; }

  void fill(const float* row, std::span<const int> row_places) const {
    for (int64_t column = 0, skip = 0; column < columns;
         column += CHUNK_COLUMNS, skip += stride()) {
      char* first = at(row_places[0]) + skip;
      product.quantize(row + column, std::min<int64_t>(CHUNK_COLUMNS, columns - column), first);
      for (int place : row_places.subspan(1))
        std::memcpy(at(place) + skip, first, product.input_bytes);
    }
  }
};

struct Multiplication {
  Weights weights;
  Inputs inputs;
  float* results;

  void compute(int64_t panel, Routes::Batch batch, const Routes& routes) const {
    float* outputs[BATCH_TOKENS];
    for (int t = 0; t < batch.count; t++) {
      outputs[t] = results + routes.row_at[batch.first_place + t] * weights.rows +
                   panel * weights.product.panel_rows;
    }
    const int rows = weights.rows_in(panel);
    if (batch.expert == NO_EXPERT) {
      for (int t = 0; t < batch.count; t++) std::fill_n(outputs[t], rows, 0);
      return;
    }
    weights.product.multiply(weights.panel(batch.expert, panel), rows, weights.blocks,
                             inputs.at(batch.first_place), inputs.stride(), outputs, batch.count);
  }
};

const Routes& add_routes(Program& program, const Tensor* node) {
  Routes& routes = program.make<Routes>(row_count(node));
  if (const Tensor* ids = node->src[2]) {
    const auto route = [=, &routes](int64_t) { routes.follow(ids, node->src[0]->ne[2]); };
    // Routing counts as one row, so it shares a stage only if one thread runs that whole stage.
    program.add_rows({1, row_count(node), {{ids, false, false}}, route});
  } else {
    routes.take_all();
  }
  return routes;
}

// A token has one row of the source for each of its experts, or one for them all.
void add_quantization(Program& program, const Tensor* source, const Routes& routes, Inputs inputs) {
  const int64_t uses = inputs.places / row_count(source);
  const auto compute = [=, &routes](int64_t row) {
    inputs.fill(RowIndex(source, row).in(source),
                std::span(routes.place_of).subspan(row * uses, uses));
  };
  program.add_rows({row_count(source), source->ne[0], {{source, false, true}}, compute});
}

}  // namespace

void gather_products(ggml::Graph& graph) {
  Tensor** const end = graph.nodes + graph.n_nodes;
  for (Tensor** node = graph.nodes; node < end; node++) {
    if (!is_product(*node)) continue;
    Tensor** const limit = node + std::min<ptrdiff_t>(SIBLING_DISTANCE, end - node);
    Tensor** const sibling =
        std::find_if(node + 1, limit, [&](Tensor* t) { return are_siblings(*node, t); });
    if (sibling < limit) std::rotate(node + 1, sibling, sibling + 1);
  }
}

size_t Planner::add_products(std::span<Tensor*> nodes) {
  const Tensor* source = nodes[0]->src[1];
  const Routes& routes = add_routes(program, nodes[0]);
  auto& multiplications = program.make<std::vector<Multiplication>>();
  size_t used_bytes = 0;
  const int shards = Weights(nodes[0]->src[0]).shards;
  auto& panels = program.make<std::vector<int64_t>>(shards);
  for (Tensor* node : nodes) {
    if (!are_siblings(nodes[0], node)) break;
    const Weights weights(node->src[0]);
    Inputs inputs = {weights.product, input_memory, used_bytes, source->ne[0], row_count(node)};
    const auto same =
        std::find_if(multiplications.begin(), multiplications.end(), [&](auto& earlier) {
          return earlier.weights.product.quantize == weights.product.quantize;
        });
    if (same != multiplications.end()) {
      inputs.offset = same->inputs.offset;
    } else {
      used_bytes = inputs.end();
      add_quantization(program, source, routes, inputs);
    }
    multiplications.push_back({weights, inputs, static_cast<float*>(node->data)});
    for (int shard = 0; shard < shards; shard++) panels[shard] += weights.panels_in(shard);
  }
  input_memory.resize(std::max(input_memory.size(), used_bytes));

  const auto compute = [&panels, &multiplications, &routes](int shard, int64_t job) {
    int64_t panel = job % panels[shard];
    const Multiplication* m = multiplications.data();
    for (; panel >= m->weights.panels_in(shard); m++) panel -= m->weights.panels_in(shard);
    m->compute(shard * m->weights.shard_panels + panel, routes.batches[job / panels[shard]],
               routes);
  };
  const auto count = [&panels, &routes](int shard) {
    return panels[shard] * routes.batches.size();
  };
  program.add_jobs(shards, count, compute);
  return multiplications.size();
}

void Planner::add_lookup(Tensor* node) {
  const Tensor* ids = node->src[1];
  const Weights weights(node->src[0]);
  const auto read = [=](int shard, int64_t row) {
    const int32_t id =
        *reinterpret_cast<int32_t*>(static_cast<char*>(ids->data) + row * ids->nb[0]);
    assert(0 <= id && id < weights.rows);
    const int size = weights.product.panel_rows;
    if (id / size / weights.shard_panels != shard) return;
    weights.product.read_row(weights.panel(0, id / size), id % size, weights.blocks,
                             RowIndex(node, row).in(node));
  };
  if (weights.shards > 1)
    return program.add_jobs(weights.shards, [=](int) { return node->ne[1]; }, read);
  const auto compute = [=](int64_t row) { read(0, row); };
  program.add_rows({node->ne[1], node->ne[0], {{node, true, true}, {ids, false, false}}, compute});
}

}  // namespace warmlane
