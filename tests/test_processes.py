from modelyard.processes import free_port


def test_ports_that_are_picked_together_differ():
    assert len({free_port() for _ in range(1000)}) == 1000
