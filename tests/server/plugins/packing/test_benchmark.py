"""The packing benchmark, on a small trace of its own."""

from benchmarks import packing


def test_the_benchmark_ranks_the_policies_on_a_trace_that_strands_devices(tmp_path):
    (tmp_path / "traces").mkdir()
    machines = [f"n{number},{16000 if number % 2 else 96000},262144,4,T4" for number in range(12)]
    tasks = ["2000,1024,1,250,", "2000,1024,1,750,T4", "4000,1024,1,1000,", "12000,1024,2,1000,", "12000,1024,0,0,"]
    files = {
        "openb_node_list_gpu_node.csv": ["sn,cpu_milli,memory_mib,gpu,model", *machines],
        "openb_pod_list_small.csv": ["cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec", *tasks * 10],
    }
    for name, lines in files.items():
        (tmp_path / "traces" / name).write_text("\n".join(lines))
    results = packing.measure(tmp_path, ["small"], seeds=[1, 2])["small"]
    allocated = {policy: results[policy]["allocated_percent"] for policy in packing.POLICIES}
    assert max(allocated["spread"], allocated["pack"]) < allocated["least-fragmentation"] <= 100
