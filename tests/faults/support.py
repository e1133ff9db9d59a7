from agentfault.faults.storage import as_integers


def bits_of(module):
    return {name: as_integers(parameter).clone() for name, parameter in module.named_parameters()}


def changed(module, before):
    """The (parameter, index) of each element whose bits differ from `before`."""
    return {
        (name, tuple(at)) for name, now in bits_of(module).items() for at in (now != before[name]).nonzero().tolist()
    }
