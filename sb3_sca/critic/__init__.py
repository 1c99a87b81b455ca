"""The structured critic Ĵ(x, η) = β(x, η)·J₀(x): its networks, its ONNX runtime and its file format.

| In the method | In the code |
|---|---|
| Ĵ(x, η) = β(x, η)·J₀(x) | ``network.StructuredCritic.forward`` in torch, ``Critic.compute_value`` at run time |
| The base critic J₀, and β | ``StructuredCritic.compute_base_value``, ``Critic.base`` and ``Critic.beta`` |
| The fit of J₀ | ``offline.structure.fit_base_critic`` |
| The fit of β | ``offline.structure.fit_beta``, or ``offline.agents.agent_fit.fit_agent_beta`` on an agent's critic |
| The Bellman backup | ``Critic.compute_q_values``, which ends in ``models.objective.bellman_backup`` |
| The Bellman residual | ``diagnostics.compute_bellman_residual`` |
"""
