startup = memory = commands = simulated = growth = traffic = None
