# Description: Choose DeepEP's high-throughput configs by the size of the expert-parallel group
#  Stock checks the supported sizes and picks the dispatch and combine configs by DP size, but the
#  buffer spans DP x TP ranks. At DP 4 x TP 4 the internode combine asserts: 16 ranks need chunks of
#  at least 12 tokens, and the config for 4 ranks has 6. Tested against a stand-in for DeepEP.
# Kind: fix
# Upstream: fixed by 0.22.1
# Proof: tests/proofs/test_deepep_configs.py::test_configs_are_those_of_the_whole_group
from vllm._graft import run_stock

run_stock(globals())


def _choose_configs_by_ep_size(cls: type) -> None:
    from deep_ep import Buffer

    def getter(config_for):
        def config(self):
            ep_size = self.num_dispatchers()
            return config_for(ep_size) if ep_size in self.available_rank_configs else None

        return config

    cls._get_dispatch_config = getter(Buffer.get_dispatch_config)
    cls._get_combine_config = getter(Buffer.get_combine_config)


_choose_configs_by_ep_size(globals()["DeepEPHTPrepareAndFinalize"])
