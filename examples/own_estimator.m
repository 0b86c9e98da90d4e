% Your own estimator in MATLAB or Octave, between these two commands:
%   fas-jax simulate --pilots=13,26,51 --output=trials.mat
%   fas-jax score --input=trials.mat --estimates=mine.mat --estimators=lmmse,adaptive --output=runs/mine
t = load('trials.mat');                       % pilots, mask and history are trials x rows x cols
ports = prod(t.shape);
snapshots = double(reshape(t.training, [], ports));
R = snapshots.' * conj(snapshots) / size(snapshots, 1);

field = zeros(size(t.pilots));
for n = 1:size(t.pilots, 1)
    probed = t.mask(n, :) ~= 0;
    pilots = double(t.pilots(n, probed)).';
    field(n, :) = R(:, probed) * ((R(probed, probed) + double(t.noise_var(n)) * eye(nnz(probed))) \ pilots);
end
save('mine.mat', 'field', '-v7');
