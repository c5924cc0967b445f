#include "transport/nccl_choice.h"

#include <algorithm>
#include <set>

#include "transport/network.h"

namespace crossdock {

bool chooses_nccl(Mesh& mesh, const Settings& settings, const GpuId& gpu) {
  struct Wish {
    Carrier collectives;
    NetworkChoice network;
    GpuId gpu;
  };
  const std::vector<Wish> wishes = mesh.gather(Wish{settings.collectives, settings.network, gpu});
  std::set<GpuId> gpus;
  for (int rank = 0; rank < mesh.roster().size(); ++rank) {
    if (wishes[rank].collectives != wishes[0].collectives) {
      throw mesh.roster().error(text(mesh.roster().describe({0, rank}),
                                     " differ in CROSSDOCK_COLLECTIVES; give all ranks the same"),
                                {0, rank});
    }
    gpus.insert(wishes[rank].gpu);
  }
  if (settings.collectives != Carrier::kAuto) {
    return settings.collectives == Carrier::kNccl;
  }
  const bool wire_is_free =
      std::ranges::all_of(wishes, [](const Wish& wish) { return wish.network == NetworkChoice::kAuto; });
  return mesh.spans_hosts() && wire_is_free && gpus.size() == wishes.size() &&
         !Network(mesh, settings, "").uses_verbs();
}

}  // namespace crossdock
