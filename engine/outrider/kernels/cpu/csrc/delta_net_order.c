// The order in which Gated DeltaNet visits a tree's nodes: depth first, with each node's largest subtree last.
//
// A last child overwrites its parent's state, and any other writes one level up. So no state is ever copied, a chain
// needs one level, and a tree needs at most the logarithm of its size.
#include "delta_net.h"

typedef struct {
    int32_t size, last_child; // size counts the steps of its subtree
    int32_t next, end, level; // of its children's steps
} Node;

int64_t order_nodes(const int64_t *parents, int64_t count, int64_t first_new, int64_t tree_start, Step *steps) {
    Node all[count + 1], *nodes = all + 1, *root = all;
    memset(all, 0, sizeof all);
    for (int64_t node = count - 1; node >= 0; node--) {
        if (node < first_new && !nodes[node].size) continue;
        Node *own = &nodes[node], *parent = &nodes[parents[node]];
        own->size++;
        if (!parent->size || own->size > nodes[parent->last_child].size) parent->last_child = node;
        parent->size += own->size;
    }
    root->end = root->size;
    for (int64_t node = 0; node < count; node++) {
        if (!nodes[node].size) continue;
        Node *own = &nodes[node], *parent = &nodes[parents[node]];
        const bool is_last = parent->last_child == node;
        const int32_t index = is_last ? parent->end - own->size : parent->next;
        if (!is_last) parent->next += own->size;
        own->next = index + 1, own->end = index + own->size, own->level = parent->level + !is_last;
        const int32_t first_sibling = parent->end - parent->size + (parent != root);
        steps[index] = (Step){tree_start + node, parent->level, index == first_sibling};
    }
    return root->size;
}
