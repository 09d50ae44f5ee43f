from dlviz import simulate
from dlviz.simulation import simulation


def test_a_later_epochs_first_batches_come_at_the_pace_of_all_workers():
    """Fourteen workers need 1.28 s for a batch each, and so 0.09 s a batch together."""
    first = simulate([0.02] * 64 * 70, num_workers=14, batch_size=64, step_seconds=0.06)
    costs, settings = simulation.starting_point(first)
    ours = simulation.change(costs * 2, settings, loader="dlviz", in_order=False)
    tables = simulation.timeline_of(*ours).epoch(1)._tables
    got = sorted(tables.batches["got"] - tables.epochs["start"][0])
    assert got[0] < 0.3 and got[3] < 0.9
