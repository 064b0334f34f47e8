"""From a graph to what an emitter needs: graph → stages → passes over memory."""
